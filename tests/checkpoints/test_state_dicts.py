"""State moves between prepared and plain models and optimizers in torch's own format."""

import io

import pytest
import torch

from tests.checkpoints.runs import Run, assert_identical
from tests.checkpoints.test_resume import named_optimizer
from tests.support.training import STREAMED, adamw, on_ranks


def hand_over(giver, taker):
    parts = zip(*([r.model, *r.optimizers, *r.schedulers] for r in (giver, taker)), strict=True)
    for ours, theirs in parts:
        torch.save(ours.state_dict(), file := io.BytesIO())
        theirs.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    taker.step = giver.step
    assert_identical(taker.state(), giver.state())


def move_state(name):
    """Train two steps plainly, two prepared and two plainly again."""
    optimizer = named_optimizer(name) if name else adamw
    first, reference = Run(None, optimizer=optimizer), Run(None, optimizer=optimizer)
    second = Run(STREAMED | {"chunk_size": 300}, seed=1, optimizer=optimizer)
    third = Run(None, seed=2, optimizer=optimizer)
    losses = first.train(2)
    hand_over(first, second)
    losses += second.train(2)
    hand_over(second, third)
    losses += third.train(2)
    expected = reference.train(6), reference.state()
    torch.testing.assert_close((losses, third.state()), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", [None, "SGD", "NAdam", "Adafactor"])
def test_state_goes_from_plain_to_prepared_and_back(ranks, name, count):
    on_ranks(ranks, count, move_state, name)


def test_load_state_dict_reports_as_torch_does():
    for model in (Run(None).model, Run(STREAMED).model):
        state = model.state_dict()
        assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
        state["more"] = state.pop("gain")
        assert model.load_state_dict(state, strict=False) == (["gain"], ["more"])
        with pytest.raises(RuntimeError, match=r"size mismatch for conv\.bias"):
            model.load_state_dict({"conv.bias": torch.ones(1, 2)}, strict=False)
