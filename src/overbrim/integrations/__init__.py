"""Transformers and Lightning. Neither is imported before it is used."""
