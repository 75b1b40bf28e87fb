"""Tensors that are paged to the device on use, so that any optimizer's own code can run."""
