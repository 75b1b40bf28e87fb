"""``overbrim bench``: fixed workloads, each timed beside its baseline."""
