"""Attention with no mask on a sample of the causal architectures.

``python -m tests.ops.attention.test_varlen_architectures`` tries them all, which takes minutes.
"""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch

from overbrim.ops.attention import varlen
from tests.ops.attention.test_padding import any_length
from tests.ops.attention.test_varlen import CALLS, by_name
from tests.support.architectures import CAUSAL_KINDS, VOCAB, small_model
from tests.support.metered import on_cpu

pytestmark = on_cpu


def _results(model, call):
    ids = torch.randint(3, VOCAB, (2, 10), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(1)
    model.zero_grad()
    output = model(input_ids=ids, labels=ids, use_cache=False, **call)
    output.loss.backward()
    return output.logits, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def compare(kind, switch=varlen.use_where_possible):
    """Return the calls that had no mask, or None if the stock model cannot run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (plain := small_model(kind)) is None:
            return None
        ours, maskless = copy.deepcopy(plain.eval()), []
        switch(ours)
        for name, call in CALLS.items():
            try:
                expected = _results(plain, call)
            except Exception:
                return None
            with any_length(), mock.patch.object(varlen, "attend", wraps=varlen.attend) as attend:
                found = _results(ours, call)
            torch.testing.assert_close(found, expected, msg=f"{kind}, {name}: {{}}".format)
            maskless += [name] * attend.called
    return maskless


@pytest.mark.parametrize("kind", ["gpt2", "olmoe"])
def test_a_model_that_has_flash_attention_needs_no_mask(kind):
    assert compare(kind) == ["packed", "padded"]


@pytest.mark.parametrize("switch", [varlen.use_where_possible, by_name])
@pytest.mark.parametrize("kind", ["doge", "falcon", "minimax_m3_vl_text"])
def test_a_model_that_reads_its_mask_or_asks_for_sdpa_gets_both(kind, switch):
    assert compare(kind, switch) == []


if __name__ == "__main__":
    for name in sys.argv[1:] or CAUSAL_KINDS:
        try:
            print(name, compare(name), flush=True)
        except Exception as error:
            print(name, "FAILED", repr(error)[:300], flush=True)
