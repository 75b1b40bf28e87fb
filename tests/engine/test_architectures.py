"""Streamed weights, offloaded inputs and tiles, on architectures whose blocks are unusual.

``python -m tests.engine.test_architectures`` tries every causal one on two ranks, in minutes.
"""

import sys
import warnings
from functools import partial

import pytest
import torch

from tests.blocks.test_long_batches import small_tiles
from tests.support.architectures import CAUSAL_KINDS, VOCAB, init_unit_embeddings, small_model
from tests.support.metered import on_cpu
from tests.support.ranks import Ranks
from tests.support.small_sizes import fusing_small_losses
from tests.support.training import STREAMED, Loop, assert_same, on_ranks, train
from tests.support.training_cases import Case

pytestmark = on_cpu


def _build(kind):
    model = small_model(kind, depth=2)
    init_unit_embeddings(model)
    # BigBird's first forward builds layers, which shifts each rank's dropout from the reference.
    return model.train(kind != "big_bird")


def _loss(model, generator, step, rank):
    ids = torch.randint(3, VOCAB, (2, 9), generator=generator)
    torch.manual_seed(2 * step + rank)  # The reference draws each rank's dropout in turn.
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def compare(kind):
    """Return whether the stock model runs, and so was compared."""
    case, loop = Case(kind, "", partial(_build, kind), _loss), Loop(steps=2, accumulate=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            plain = train(case, loop)
        except Exception:
            return False
        with small_tiles(), fusing_small_losses():
            assert_same(train(case, loop, STREAMED | {"activations": "offload"}), plain)
    return True


# Keys that pass between blocks in a dict; a backward of its own; one block inside several others.
@pytest.mark.parametrize(("kind", "count"), [("gemma4_text", 2), ("reformer", 1), ("zamba2", 1)])
def test_training_is_plain_pytorchs(ranks, kind, count):
    assert all(on_ranks(ranks, count, compare, kind))


if __name__ == "__main__":
    from tests.engine import test_architectures  # The ranks cannot import from __main__.

    pool = Ranks(2)
    for name in sys.argv[1:] or CAUSAL_KINDS:
        try:
            print(name, all(pool.run(test_architectures.compare, name)), flush=True)
        except AssertionError as error:
            print(name, "FAILED", str(error)[-400:], flush=True)
            pool = Ranks(2)
    pool.close()
