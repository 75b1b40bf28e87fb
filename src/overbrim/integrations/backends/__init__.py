"""Translate what a program asks of DeepSpeed or FSDP, neither of which then runs."""
