"""Wherever an exception or a signal lands, a save is right, or raises."""

import _thread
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
from overbrim.checkpoints import restoring
from overbrim.engine.init import build as building
from overbrim.platform import signals
from overbrim.platform.torch_private import internals
from tests.engine.interrupting import CONFIGS, assert_at_a_step, build, interrupt, step
from tests.support.training import STREAMED, adamw, prepare


@pytest.fixture(autouse=True)
def no_hooks_left():
    """An interrupted forward keeps its saved-tensor hooks until that model's next one."""
    yield
    while internals.saved_tensor_hooks() is not None:
        torch._C._autograd._pop_saved_tensors_default_hooks()


@pytest.mark.parametrize("options", CONFIGS)
def test_ctrl_c_and_then_a_save(options, tmp_path):
    assert interrupt(12, options, tmp_path) == {"saved": 12}


@pytest.mark.parametrize("function", ["unbind", "bind", "move_to", "attach", "detach", "_start"])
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


def test_a_second_ctrl_c_is_not_put_off(monkeypatch, request):
    # A background shell ignores it.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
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
        mock.patch.object(restoring, "restore_slot_state", side_effect=KeyboardInterrupt),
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
