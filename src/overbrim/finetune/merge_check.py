"""Measures how far a merged model's predictions are from those of the model that was trained."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.config import Config
from overbrim.engine import choose_precision
from overbrim.finetune.batches import records_in
from overbrim.finetune.data.tokenizing import TOKEN

# The merged model runs on the CPU, with one layer in memory at a time.
_MOST_TOKENS = 256
# The KL divergence a token, in nats, that rounding may cause.
_IN_FP32, _IN_HALF, _IN_FP8 = 1e-4, 0.05, 0.25


def first_record(sequence: np.ndarray) -> Tensor:
    """Return a row of ids with the end of a sequence's first record, where its reply is."""
    record = records_in(sequence)[0]
    return torch.from_numpy(record[-_MOST_TOKENS:] & TOKEN).long()[None]


def stream_weights(model: nn.Module, tick: Callable[[], None]) -> None:
    """Give each layer of a lazy model real weights while it runs, calling ``tick`` before.

    Otherwise a loop over experts would read their whole stack again for each one.
    """
    lazy_weights = {each: dict(each.named_parameters(recurse=False)) for each in model.modules()}

    def compute(module: nn.Module, _: Any) -> None:
        tick()
        for name, weight in lazy_weights[module].items():
            setattr(module, name, nn.Parameter(lazy.compute(weight), requires_grad=False))

    def drop(module: nn.Module, *_: Any) -> None:
        for name, weight in lazy_weights[module].items():
            setattr(module, name, weight)

    for module in filter(lazy_weights.get, lazy_weights):
        module.register_forward_pre_hook(compute)
        module.register_forward_hook(drop)


@torch.no_grad()
def log_probabilities(model: Any, ids: Tensor) -> Tensor:
    with torch.compiler.set_stance("force_eager"):
        return model(input_ids=ids, use_cache=False).logits[0].cpu().double().log_softmax(-1)


def divergence(expected: Tensor, found: Tensor) -> float:
    """Return the mean KL divergence of ``found`` from ``expected``."""
    terms = torch.where(expected == found, 0, expected.exp() * (expected - found))
    return max(terms.sum(-1).mean().item(), 0.0)


def most_divergence(model: Any, config: Config, device: torch.device) -> float:
    """Training may have rounded the weights and activations, and merging may round the sums."""
    dtypes = {param.dtype for param in model.parameters() if param.is_floating_point()}
    exact = dtypes | {choose_precision(config.precision, device)} == {torch.float32}
    return _IN_FP8 if config.fp8 else _IN_FP32 if exact else _IN_HALF
