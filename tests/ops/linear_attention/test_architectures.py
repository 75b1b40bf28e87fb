"""The loss and every gradient of Transformers' hybrids, against their own code in fp32.

``python -m tests.ops.linear_attention.test_architectures`` tries every one, on one and two ranks.
"""

import copy
import itertools
import re
import sys
import warnings

import peft
import pytest

from overbrim.errors import Unsupported
from overbrim.finetune.lora import Lora
from overbrim.ops.linear_attention.layers import has_known_scan
from tests.finetune import small_models
from tests.ops.attention.test_varlen import by_name
from tests.ops.linear_attention import hybrids
from tests.support.architectures import CAUSAL_KINDS, small_model
from tests.support.metered import on_cpu
from tests.support.ranks import Ranks
from tests.support.training import STREAMED, adamw, on_ranks, place, prepare

pytestmark = on_cpu
WAYS = ("full", "lora", "quantized", "packed")
_OWN_SIZES = ("bailing_hybrid", "lfm2", "qwen4_exp_text", "zamba")


def _build(kind, way):
    """Return the model if it runs, and its text meets a recurrence or a convolution."""
    model = small_models.build(kind) if kind in _OWN_SIZES else small_model(kind)
    names = [name for name in model.state_dict() if "_tower." not in name] if model else []
    if not re.search(r"A_log|\.conv|slope_rate", " ".join(names)):
        return None
    hybrids.remember_long(model).eval()
    if way in ("lora", "quantized"):
        targets = Lora(rank=2, alpha=2, targets=None).choose_targets(model)
        options = {name: value for name, value in targets.items() if value}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, **options)).eval()
        for name, param in model.named_parameters():
            if "lora_B" in name:
                param.data.normal_(std=0.02)
    try:
        copy.deepcopy(model)(input_ids=hybrids.tokens(9), use_cache=False).logits.sum().backward()
    except Exception:
        return None
    return model


def compare(kind, way):
    """Return whose scan ran, or "refused" for packed rows. None if the kind is no hybrid."""
    (rank, count), packs = place(), way == "packed"
    with warnings.catch_warnings(action="ignore"), hybrids.scans() as scans:
        if (plain := _build(kind, way)) is None:
            return None
        model = by_name(copy.deepcopy(plain)) if packs else copy.deepcopy(plain)
        options = {"quantize": "nf4", "activations": "recompute"} if way == "quantized" else {}
        prepare(model, adamw(model), **STREAMED, **options)
        if way == "quantized":
            plain = copy.deepcopy(model)  # A plain model with the rounded weights.
        ids, call = (
            hybrids.tokens(seed=rank),
            {"position_ids": hybrids.positions()} if packs else {},
        )
        try:
            logits = model(input_ids=ids, use_cache=False, **call).logits
        except Unsupported:
            assert packs
            return "refused"
        found, calls, losses = hybrids.results(model, logits, ids), scans.call_count, []
        for ids in (hybrids.tokens(seed=player) for player in range(count)):
            logits = hybrids.each_alone(plain, ids) if packs else plain(ids, use_cache=False).logits
            losses.append(hybrids.loss_of(logits, ids))
            (losses[-1] / count).backward()
        hybrids.assert_equal(found, (losses[rank], hybrids.take_gradients(plain)))
    assert calls == scans.call_count and bool(calls) == any(map(has_known_scan, plain.modules()))
    return "ours" if calls else "own"


@pytest.mark.parametrize(
    ("kind", "way", "count", "outcome"),
    [
        ("olmo_hybrid", "quantized", 2, "ours"),
        ("qwen3_next", "lora", 1, "ours"),
        ("zamba2", "packed", 2, "ours"),
        ("mamba2", "full", 1, "ours"),
        ("mamba2", "packed", 1, "refused"),
        ("lfm2_moe", "full", 1, "own"),
    ],
)
def test_the_loss_and_every_gradient(ranks, kind, way, count, outcome):
    assert on_ranks(ranks, count, compare, kind, way) == [outcome] * count


if __name__ == "__main__":
    from tests.ops.linear_attention import test_architectures as named  # Ranks have no __main__.

    pool = Ranks(2)
    for name, way in itertools.product(sys.argv[1:] or CAUSAL_KINDS, WAYS):
        try:
            if alone := compare(name, way):
                print(name, way, alone, pool.run(named.compare, name, way), flush=True)
        except Exception as error:
            print(name, way, "FAILED", repr(error)[-400:], flush=True)
            pool.close()
            pool = Ranks(2)
    pool.close()
