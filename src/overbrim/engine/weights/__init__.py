"""Whole weights on the device: fetch them for each use, and evict them after it."""
