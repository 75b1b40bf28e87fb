"""Taking gradients from autograd, reducing them, and serving ``.grad``."""
