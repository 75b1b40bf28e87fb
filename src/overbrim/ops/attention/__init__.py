"""Attention without a mask, over padded or packed sequences."""
