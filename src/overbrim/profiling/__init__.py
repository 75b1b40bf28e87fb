"""The order in which chunks are used."""
