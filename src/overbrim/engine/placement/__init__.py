"""Change the plan of a running model, and move its chunks between tiers."""
