"""The parts of ``LazyLogits``: expressions over rows, and the operators on them."""
