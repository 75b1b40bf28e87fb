"""Updates of stored state, and the loss scale."""
