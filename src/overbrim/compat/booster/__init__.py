"""``Booster``, its plugins and its checkpoint files."""
