"""Faster equals of a model's own code: the loss and attention."""
