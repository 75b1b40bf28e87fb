"""Wherever an exception or a signal lands, a save is right, or raises."""

import _thread
import contextlib
import copy
import itertools
import queue
import signal
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import overbrim
from overbrim.checkpoints import loading
from overbrim.engine.preparation import build as building
from overbrim.engine.preparation.api import engine_of
from overbrim.platform import signals
from overbrim.platform.torch_private import internals
from tests.engine.interrupting import CONFIGS, assert_at_a_step, build, interrupt, step
from tests.support import twins
from tests.support.training import STREAMED, adamw, prepare


@pytest.mark.parametrize("options", CONFIGS)
def test_ctrl_c_and_then_a_save(options, tmp_path):
    assert interrupt(12, options, tmp_path) == {"saved": 12}


@pytest.mark.parametrize(
    "function", ["unbind", "bind", "move_to", "attach", "detach", "start_early"]
)
def test_an_exception_that_cannot_be_put_off(function, tmp_path):
    def trace(frame, event, _):
        ours = "overbrim" in frame.f_globals["__name__"] and frame.f_code.co_name == function
        if ours and event == "return" and next(calls) == chosen:
            raise KeyboardInterrupt

    for chosen in (0, 7, 20):  # noqa: B007
        pair, reference, resumed = (build(CONFIGS[1]) for _ in range(3))
        calls = itertools.count()
        step(*pair), step(*reference)
        overbrim.save(tmp_path, *pair)
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(trace)
            for _ in range(30):
                step(*pair)
        sys.setprofile(None)
        try:
            overbrim.save(tmp_path, *pair)
        except overbrim.OverbrimError as error:
            assert "half done" in str(error)
        overbrim.load(tmp_path, *resumed)
        assert_at_a_step(resumed, reference)


def compile_in_place(module):
    module.compile(backend="eager")
    return module


def wrap_first(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


CALLED = {
    "the model": lambda model: model,
    "a part": lambda model: model[0],
    "a compiled model": compile_in_place,
    "a compiled part": lambda model: compile_in_place(model[0]),
    "a wrapped model": lambda model: torch.compile(model, backend="eager"),
    "a model with a compiled part": lambda model: compile_in_place(model[0]) and model,
    "a model with a wrapped part": wrap_first,
}


@pytest.mark.parametrize("options", [{}, STREAMED])
@pytest.mark.parametrize("called", CALLED)
def test_ctrl_c_in_forward_leaves_the_masters_and_no_hooks(called, options):
    armed = []

    class Stop(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            if armed:
                raise armed.pop()
            return x

    def program(model, optimizer):
        torch.compiler.reset()
        params, call = list(model.parameters()), CALLED[called](model)
        call(twins.batch())
        armed.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            call(twins.batch())
        assert all(now is then for now, then in zip(model.parameters(), params, strict=True))
        assert model[1].weight is params[-2] and internals.saved_tensor_hooks() is None
        state = copy.deepcopy(model.state_dict())
        twins.train(model, optimizer)
        return state

    def build():
        return nn.Sequential(twins.layers().insert(1, Stop()), nn.Linear(twins.WIDTH, twins.WIDTH))

    twins.assert_alike(program, options, build)


@pytest.fixture
def ctrl_c_raises():
    """A background shell ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_at_any_line_of_an_operation_on_a_master(ctrl_c_raises):
    def trace(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("overbrim.engine.")
        if ours and event == "line" and next(lines) == chosen:
            signal.raise_signal(signal.SIGINT)
        return trace if ours else None

    model = twins.layers()
    prepare(model, twins.sgd(model), precision="bf16")
    weight = model[0].weight
    expected = weight.sum()
    for chosen in itertools.count():  # noqa: B007
        model(twins.batch())
        assert not list(engine_of(model, "").loans)
        lines = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            weight.sum()
            break
        sys.settrace(None)
        assert torch.equal(weight.sum(), expected)
    sys.settrace(None)
    assert chosen > 100


def test_a_second_ctrl_c_is_not_put_off(monkeypatch, ctrl_c_raises):
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0)
    reached = []
    with pytest.raises(KeyboardInterrupt), signals.deferred:
        for count in range(3):
            signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [0]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_thread_that_python_did_not_start_stays_unlisted():
    """Autograd's, on a GPU. Once listed it stays, and a program that joins all threads fails."""
    listed = queue.SimpleQueue()

    def backward():
        with signals.deferred:
            signals.deliver_if_stuck(0.0)
        listed.put(threading.get_ident() in {each.ident for each in threading.enumerate()})

    _thread.start_new_thread(backward, ())
    assert not listed.get(timeout=30)


def test_a_model_that_is_half_loaded_is_not_saved(tmp_path):
    pair = build(CONFIGS[0])
    overbrim.save(tmp_path, *pair)
    with (
        mock.patch.object(loading, "_slot_state", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        overbrim.load(tmp_path, *pair)
    with pytest.raises(overbrim.CheckpointError, match="mixture"):
        overbrim.save(tmp_path, *pair)
    overbrim.load(tmp_path, *pair)
    overbrim.save(tmp_path, *pair)


@pytest.mark.parametrize("stored", [0, 1])
def test_a_prepare_that_fails_leaves_the_weights_or_says_they_are_lost(stored):
    model = nn.Linear(4, 4)
    before = model.weight.detach().clone()
    with (
        mock.patch.object(building, "_store", side_effect=[None] * stored + [MemoryError()]),
        pytest.raises(overbrim.OverbrimError if stored else MemoryError) as caught,
    ):
        prepare(model, adamw(model), **STREAMED)
    if not stored:
        assert torch.equal(prepare(model, adamw(model))[0].state_dict()["weight"], before)
        return
    caught.match("are lost")
    for use in (lambda: model.weight.sum(), lambda: prepare(model, adamw(model))):
        with pytest.raises(overbrim.OverbrimError):
            use()
