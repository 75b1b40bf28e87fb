"""What a step does: the order in which it uses chunks, its memory and its time."""
