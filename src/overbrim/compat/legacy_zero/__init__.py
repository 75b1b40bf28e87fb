"""Op hooks and per-tensor sharding, which programs subclass."""
