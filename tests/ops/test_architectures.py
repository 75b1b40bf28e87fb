"""The fused loss on every causal architecture, and compilation on a sample of them.

``python -m tests.ops.test_architectures`` compiles them all, which takes many minutes.
"""

import copy
import sys
import warnings

import pytest
import torch

import overbrim
from overbrim.blocks.search import find_blocks
from tests.support.architectures import CAUSAL_KINDS, VOCAB, init_unit_embeddings, small_model
from tests.support.metered import on_cpu
from tests.support.small_sizes import counting_fused_losses, counting_graphs, fusing_small_losses

pytestmark = on_cpu


def _results(model, ids):
    torch.manual_seed(1)
    output = model(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    grads = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
    return output.loss, output.logits.clone(), grads


def compare(kind, compiled):
    """Return how many losses were fused and graphs made, or None if the stock model cannot run."""
    ids = torch.randint(3, VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (model := small_model(kind, depth=2)) is None:
            return None
        init_unit_embeddings(model)
        try:
            expected = _results(copy.deepcopy(model).train(), ids)
        except Exception:
            return None
        config = overbrim.Config(compile=compiled and bool(find_blocks(model)))
        overbrim.prepare(model.train(), torch.optim.AdamW(model.parameters()), config)
        with fusing_small_losses(), counting_fused_losses() as fused, counting_graphs() as graphs:
            torch.testing.assert_close(_results(model, ids), expected, msg=lambda m: f"{kind}: {m}")
    return fused.call_count, len(graphs)


def test_the_fused_loss_is_every_models_own():
    found = [each for kind in CAUSAL_KINDS if (each := compare(kind, False))]
    assert sum(fused for fused, _ in found) > 100


@pytest.mark.parametrize("kind", ["gemma2", "gpt2"])
def test_compiled_blocks_are_the_models_own(kind):
    assert all(compare(kind, True))


if __name__ == "__main__":
    for name in sys.argv[1:] or CAUSAL_KINDS:
        torch.compiler.reset()
        try:
            print(name, compare(name, True), flush=True)
        except Exception as error:
            print(name, "FAILED", repr(error)[:300], flush=True)
