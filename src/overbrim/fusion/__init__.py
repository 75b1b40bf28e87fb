"""Compiled blocks, the fused loss, fp8 products and attention over packed records."""
