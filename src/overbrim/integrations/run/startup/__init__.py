"""The folder that ``overbrim run`` puts on PYTHONPATH."""
