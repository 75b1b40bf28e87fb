import pytest
import torch
from safetensors.torch import load, save

import overbrim
from overbrim import rng
from overbrim.blocks import rng_state
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device


def draw():
    return torch.rand(3).tolist() + torch.rand(3, device=device()).tolist()


def draws(seed, count):
    torch.manual_seed(seed)
    return [draw() for _ in range(count)]


def test_streams_continue_and_leave_each_other_alone():
    expected = {"a": draws(1, 3), "b": draws(2, 1), None: draws(0, 2)}
    torch.manual_seed(0)
    rng.add("a", 1)
    rng.add("b", 2)
    got = {"a": [], "b": [], None: [draw()]}
    with rng.use("a"):
        got["a"].append(draw())
        with rng.use("b"):
            got["b"].append(draw())
            with rng.use("a"), rng.use("a"):
                got["a"].append(draw())
    with pytest.raises(KeyError), rng.use("a"):
        got["a"].append(draw())
        raise KeyError
    got[None].append(draw())
    assert got == expected


def test_a_snapshot_brings_back_every_stream_and_the_current_one():
    rng.add("a/b", 1)
    rng.add("é", 2)
    rng_state.switch("é")
    draw()

    def go_on():
        found = [draw()]
        for name in ("a/b", None):
            rng_state.switch(name)
            found.append(draw())
        return found

    file = save(rng_state.snapshot())
    expected = go_on()
    rng.reset()
    rng_state.restore(load(file))
    assert rng_state.current() == "é"
    assert go_on() == expected


def test_reset_inside_a_block():
    rng.add("a", 1)
    rng.add("b", 1)
    with rng.use("a"), rng.use("b"):
        rng.reset()
    assert (rng_state.names(), rng_state.current()) == ([], None)


@pytest.mark.parametrize(
    ("name", "seed", "message"),
    [("a", 2, "exists"), ("", 1, "name"), (3, 1, "name"), ("b", 0.5, "seed"), ("b", 2**64, "seed")],
)
def test_bad_streams(name, seed, message):
    rng.add("a", 1)
    with pytest.raises(overbrim.InvalidInput, match=message):
        rng.add(name, seed)


def test_unknown_stream():
    with pytest.raises(overbrim.InvalidInput, match=r"rng\.add"), rng.use("missing"):
        pass
