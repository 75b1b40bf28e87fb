"""The user's optimizer after ``prepare``: its step and its state."""
