"""Let tiny models take the paths that are meant for large ones."""

from contextlib import contextmanager
from unittest import mock

import torch

from overbrim.ops import fused_loss
from overbrim.platform.torch_private import compiler


@contextmanager
def fusing_small_losses(numel=200):
    sizes = {"LEAST_LOGITS": 0, "_SLICE_NUMEL": numel, "_KERNEL_SLICE_NUMEL": numel}
    with mock.patch.multiple(fused_loss, **sizes):
        yield


@contextmanager
def counting_graphs(*, generate_code=False):
    """Yield the graphs that are compiled. Without code generation, all else is as usual."""
    graphs, real = [], compiler.inductor

    def backend(graph, inputs):
        graphs.append(graph)
        if generate_code:
            return real(graph, inputs)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with mock.patch.object(compiler, "inductor", backend):
        yield graphs


@contextmanager
def counting_fused_losses():
    spy, real = mock.Mock(), fused_loss.causal_loss  # The spy must not hold on to the logits.
    with mock.patch.object(fused_loss, "causal_loss", lambda *a, **k: spy() and real(*a, **k)):
        yield spy
