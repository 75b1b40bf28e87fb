"""What is kept for backward: recomputation, offloading, and the random streams they rely on."""
