"""Calls without gradients: the room that they need, and generation without hooks."""
