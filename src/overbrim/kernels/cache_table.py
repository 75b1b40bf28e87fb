"""The table from which the decode kernel reads where a cache lies: a line of int64 for each layer.

Keys and values are rows x heads x ``CAPACITY`` x size, of which ``COUNT`` tokens are filled. The
mask has a byte for each token, and its rows are ``MASK_STRIDE`` apart. ``KEYS``, ``VALUES`` and
``MASK`` are the distances in bytes from the table's own address. ``LENGTH`` also counts the tokens
that a sliding window has dropped.
"""

KEYS, VALUES, CAPACITY, COUNT, MASK, MASK_STRIDE, LENGTH = range(7)
WIDTH = 8  # Each line starts at a multiple of 16 bytes.
