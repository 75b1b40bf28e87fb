"""Decode steps of a Transformers model, replayed as CUDA graphs."""
