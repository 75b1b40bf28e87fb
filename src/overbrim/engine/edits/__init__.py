"""The program's reads and writes of weights, carried to and from the masters."""
