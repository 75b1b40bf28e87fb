"""Fetching and releasing weights, and noticing edits of them."""
