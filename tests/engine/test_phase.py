import copy

import pytest
import torch
from torch import nn

import overbrim
from overbrim.engine.phase import Phase
from overbrim.engine.preparation.api import engine_of
from tests.support.training import STREAMED, adamw, prepare


@pytest.fixture
def pair():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return prepare(model, adamw(model), **STREAMED)


def test_the_phase_follows_the_loop(pair):
    model, _ = pair
    phases, seen = engine_of(model, "").phases, []
    model[0].register_forward_hook(lambda *_: seen.append(phases.current))
    model[0].weight.register_hook(lambda _: seen.append(phases.current))
    loss = model(torch.ones(4)).sum()
    seen.append(phases.current)
    loss.backward()
    assert [*seen, phases.current] == [Phase.FORWARD, Phase.IDLE, Phase.BACKWARD, Phase.IDLE]


def test_a_failed_backward_ends_its_phase(pair):
    model, _ = pair
    model[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.ones(4)).sum().backward()
    assert engine_of(model, "").phases.current is Phase.IDLE


@pytest.mark.parametrize("phase", [Phase.STEP, Phase.AT_REST])
@pytest.mark.parametrize("call", ["forward", "backward", "step"])
def test_an_illegal_change_raises_and_harms_nothing(pair, phase, call):
    model, optimizer = pair
    loss, before = model(torch.ones(4)).sum(), copy.deepcopy(model.state_dict())
    calls = {"forward": lambda: model(torch.ones(4)), "backward": loss.backward}
    with (
        engine_of(model, "").at_rest("this test", phase=phase),
        pytest.raises(overbrim.Unsupported, match="cannot run inside this test"),
    ):
        calls.get(call, optimizer.step)()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
