"""What the fork server imports once for all the ranks."""

import gc

import torch._dynamo  # noqa: F401

import overbrim.kernels.host  # noqa: F401

gc.freeze()
