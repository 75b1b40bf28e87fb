"""The loss and every gradient of Transformers' mixtures, against their own code in fp32.

``python -m tests.ops.experts.test_architectures`` tries every one on one and two ranks, in minutes.
"""

import copy
import sys
import warnings

import peft
import pytest
import torch

from overbrim.finetune.lora import Lora
from overbrim.ops.experts.layers import layers_among
from tests.support.architectures import CAUSAL_KINDS, VOCAB, init_unit_embeddings, small_model
from tests.support.metered import on_cpu
from tests.support.mixtures import routed_calls
from tests.support.ranks import Ranks
from tests.support.training import STREAMED, adamw, on_ranks, place, prepare

pytestmark = on_cpu
WAYS = ("full", "lora", "quantized")


def _build(kind, way):
    """Return the model, or None if it is no mixture. Leading layers may be dense."""
    built = (small_model(kind, depth) for depth in (2, 4))
    mixtures = (m for m in built if m and any("expert" in n for n, _ in m.named_parameters()))
    if (model := next(mixtures, None)) is None:
        return None
    init_unit_embeddings(model)
    for name, param in model.named_parameters():
        if name.endswith("_proj_bias"):
            torch.nn.init.normal_(param, std=0.02)
    if way != "full":
        targets = Lora(rank=2, alpha=2, targets=None).choose_targets(model)
        targets = {name: value for name, value in targets.items() if value}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, **targets))
        for name, param in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(param, std=0.02)
    return model.train()


def _loss(model, rank, length):
    torch.manual_seed(rank)  # The reference draws each rank's tokens and dropout in turn.
    ids = torch.randint(3, VOCAB, (2, length) if length > 1 else (1, 1))
    logits = model(input_ids=ids, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def compare(kind, way):
    """Return the number of routed calls, or None if there is no stock mixture to compare with."""
    rank, count = place()
    with warnings.catch_warnings(action="ignore"), routed_calls() as calls:
        try:
            if (plain := _build(kind, way)) is None:
                return None
            model = copy.deepcopy(plain)
            _loss(copy.deepcopy(plain), 0, 9).backward()
        except Exception:
            return None
        options = {"quantize": "nf4", "activations": "recompute"} if way == "quantized" else {}
        prepare(model, adamw(model), **STREAMED, **options, chunk_size=2048)
        if way == "quantized":
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                theirs.data = ours.detach().clone()
        for length in (9, 1):  # One token leaves most experts with none.
            (loss := _loss(model, rank, length)).backward()
            for player in range(count):
                (expected := _loss(plain, player, length)).div(count).backward()
                if player == rank:
                    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
            for name, ours in model.named_parameters():
                theirs = plain.get_parameter(name)  # peft's own forward changes their order.
                grads = (
                    torch.zeros(p.shape) if p.grad is None else p.grad.clone()
                    for p in (ours, theirs)
                )
                torch.testing.assert_close(
                    *grads, rtol=1e-5, atol=1e-5, msg=lambda m, n=name: n + m
                )
            model.zero_grad(), plain.zero_grad()
    assert bool(calls) == bool(layers_among(plain.modules()))
    return len(calls)


# No gate; a norm after each expert; experts beside the MLP; biases; shared experts.
@pytest.mark.parametrize(
    ("kind", "way", "count"),
    [
        ("nemotron_h", "lora", 1),
        ("ergo", "quantized", 1),
        ("longcat_flash", "full", 1),
        ("gpt_oss", "quantized", 1),
        ("deepseek_v3", "quantized", 2),
    ],
)
def test_the_loss_and_every_gradient(ranks, kind, way, count):
    if kind not in CAUSAL_KINDS:
        pytest.skip("this release of Transformers lacks it")
    assert None not in on_ranks(ranks, count, compare, kind, way)


if __name__ == "__main__":
    from tests.ops.experts import test_architectures  # The ranks cannot import from __main__.

    pool = Ranks(2)
    for name in sys.argv[1:] or CAUSAL_KINDS:
        try:
            alone = [compare(name, way) for way in WAYS[:1]]
            if alone != [None]:
                alone += [compare(name, way) for way in WAYS[1:]]
                both = [pool.run(test_architectures.compare, name, way)[0] for way in WAYS]
                print(name, alone, both, flush=True)
        except Exception as error:
            print(name, "FAILED", repr(error)[-400:], flush=True)
            pool.close()
            pool = Ranks(2)
    pool.close()
