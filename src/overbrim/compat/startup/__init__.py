"""The folder that ``overbrim compat`` puts on PYTHONPATH."""
