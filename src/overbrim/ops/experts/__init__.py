"""Transformers' stacked experts, and peft's adapters on them, as matmuls on the routed rows."""
