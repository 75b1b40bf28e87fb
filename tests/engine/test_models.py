import warnings

import pytest

from tests.support.models import MODELS, gpt2, llama
from tests.support.training import PLANS, Loop, assert_same, check, on_ranks, train
from tests.support.training_cases import Case

pytestmark = pytest.mark.any_device


def check_every_choice(name):
    loop = Loop(steps=3)
    plain = train(MODELS[name], loop)
    assert min(plain.norms) > loop.max_norm
    for state in ("auto", "device", "host"):
        for weights in ("auto", "resident", "streamed"):
            assert_same(train(MODELS[name], loop, {"state": state, "weights": weights}), plain)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("count", [1, 2])
def test_every_state_and_weights_choice(ranks, count, name):
    on_ranks(ranks, count, check_every_choice, name)


def check_model(name):
    for plan in ("device-resident", "host-streamed"):
        check(MODELS[name], PLANS[plan] | {"chunk_size": 2000}, Loop(steps=3))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("llama", "gpt2")])
@pytest.mark.parametrize("count", [1, 2])
def test_model_matches_plain_pytorch(ranks, count, name):
    on_ranks(ranks, count, check_model, name)


def deep(name):
    build = {
        "llama": lambda: llama(num_hidden_layers=6),
        "gpt2": lambda: gpt2(n_layer=4),
    }
    return Case(name, "", build[name], MODELS[name].loss)


def check_budget(name, share):
    case = deep(name)
    budget = int(share * sum(param.nbytes for param in case.build().parameters()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Model state needs")
        stats = check(case, {"device_memory": budget}, Loop(steps=3)).stats
    assert 0 < stats.peak_device_bytes <= budget
    assert stats.host_bytes > 0


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("count", "share"), [(1, 0.6), (1, 1.1), (1, 3), (2, 0.6), (2, 2), (3, 0.6)]
)
def test_budget_forces_eviction_and_is_never_passed(ranks, count, share, name):
    """``share`` of the weights alone; the whole training state is four times the weights."""
    on_ranks(ranks, count, check_budget, name, share)


@pytest.mark.parametrize("activations", ["recompute", "offload"])
@pytest.mark.parametrize(("count", "name"), [(1, "gpt2"), (1, "resnet"), (1, "t5"), (2, "llama")])
def test_activation_choices(ranks, count, name, activations):
    options = PLANS["host-streamed"] | {"activations": activations}
    on_ranks(ranks, count, check, MODELS[name], options, Loop(steps=2))
