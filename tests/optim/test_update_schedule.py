"""The routes of the host's update. Without a GPU, the late device stands in for one."""

import contextlib
import copy
import gc
import math
import time
import weakref
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import overbrim
from overbrim.engine.placement.update_tuner import UpdateTuner
from overbrim.engine.preparation.api import engine_of
from overbrim.kernels import codes
from overbrim.memory import host
from overbrim.memory.ledger import TotalLedger
from overbrim.memory.pinned_pool import PinnedPool
from overbrim.optim import gpu_assisted_update, host_update, update_schedule
from overbrim.optim.host_update import HostUpdate, Route
from overbrim.optim.state_prefetch import StatePrefetch
from overbrim.optim.update_schedule import UpdateSchedule
from overbrim.planner.update import Deferral
from tests.support.metered import small_gpu
from tests.support.models import llama
from tests.support.training import PLANS, STREAMED, Loop, adamw, check, on_ranks, prepare
from tests.support.training_cases import CASES, WIDTH, device

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in CASES}
RESIDENT = PLANS["host-resident"]
DEFERRALS = {
    "WHOLE": Deferral(),
    "SPLIT": Deferral(split=1),
    "GPU": Deferral(on_gpu=1),
    "WRITTEN_BACK": Deferral(written_back=1),
    "prefetched": Deferral(on_gpu=0.01, prefetch_bytes=1 << 40),
    "mixed": Deferral(on_gpu=0.4, written_back=0.2, split=0.3, prefetch_bytes=8000),
}


def odd_layers():
    """Its parameters span several slices, and start inside blocks of 8-bit moments."""
    sizes = [WIDTH, 37, 23, 29, 31, 19, WIDTH]
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(sizes)))


def prefetch_everything(tuner, _):
    prefetch = tuner._schedule.prefetch
    for chunk in prefetch._wanted:  # Or a deferred pass that is late would end the prefetch.
        chunk.shard.wait_for_update(keep_prefetched=True)
    prefetch.advance(lambda: 1 << 40)


@contextlib.contextmanager
def routed(name):
    """Impose a deferral, with small slices and a host that lags. Yield the routes that ran."""
    taken, deferral = Counter(), DEFERRALS[name]
    start, early, step = UpdateSchedule.start, HostUpdate._run_early, StatePrefetch._step
    host_waits = {"until": 0.0, "for": 0}

    def start_with_deferral(self, *arguments):
        self.deferral = deferral
        host_waits.update({"until": time.monotonic() + 0.05, "for": taken["handed"] + 2})
        start(self, *arguments)

    def early_but_lagging(self, number, thread):
        while name in ("GPU", "WRITTEN_BACK", "mixed") and taken["handed"] < host_waits["for"]:
            if time.monotonic() > host_waits["until"]:
                break
            time.sleep(0.001)
        early(self, number, thread)
        taken[self.route.name] += 1

    def counting(key, function):
        return lambda *arguments: (taken.update([key]), function(*arguments))[1]

    patches = [
        (host_update, "TASK_NUMEL", codes.BLOCK_NUMEL),
        (gpu_assisted_update, "SLICE_NUMEL", codes.BLOCK_NUMEL),
        (update_schedule, "_LEAST_NUMEL", 1),
        (update_schedule, "is_gpu", lambda _: True),
        (UpdateSchedule, "start", start_with_deferral),
        (HostUpdate, "_run_early", early_but_lagging),
        (HostUpdate, "hand_to_gpu", counting("handed", HostUpdate.hand_to_gpu)),
        (StatePrefetch, "_step", counting("prefetched", step)),
        (UpdateTuner, "prefetch", prefetch_everything),
    ]
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_available():  # Only mapped buffers can be pinned, and tiny ones are not.
            patches.append((host, "_LEAST_MAPPED_BYTES", 1))
        else:  # Prefetching needs a device that counts activations.
            stack.enter_context(small_gpu(1 << 30))
        stack.enter_context(mock.patch("tests.support.training.late_transfers"))  # One runtime.
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield taken


def interrupt(*_):
    raise KeyboardInterrupt


def eventful_run(options, folder, build=odd_layers, make_optimizer=adamw):
    """Take twelve steps, each with something that could outdate a copy. Return all the state."""
    torch.manual_seed(0)
    model = build()
    _, optimizer = prepare(model, make_optimizer(model), chunk_size=3000, **options)
    first, generator = model[0], torch.Generator().manual_seed(1)

    def backward(scale=1.0):
        x = torch.randn(5, WIDTH, generator=generator).to(device())
        (model(x).float().square().mean() * scale).backward()

    for step, micro_batches in enumerate([2, 2, 2, 2, 2, 2, 2, 2, 3, 1, 2, 2]):
        if step == 2:  # in the forward that waits for the update
            with model[3].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
                backward()
        if step == 3:  # in the backward that prefetches
            backward()
            with model[1].weight.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
                backward()
            optimizer.zero_grad()
        for _ in range(micro_batches):
            backward(math.inf if step == 4 else 1.0)
        with torch.no_grad():
            if step == 5:
                first.weight.mul_(0.5)
                model[2].weight.grad[0] = 1
            if step == 6:
                optimizer.state[first.weight]["exp_avg"].add_(1)
            if step == 7:
                optimizer.param_groups[0]["lr"] *= 2
                first.weight.grad = None
        nn.utils.clip_grad_norm_(model.parameters(), 0.01 if step % 2 else 100)
        with pytest.warns(match="not finite") if step == 4 else contextlib.nullcontext():
            optimizer.step()
        optimizer.zero_grad()
        if step == 9:
            overbrim.save(folder, model, optimizer)
        if step == 10:
            overbrim.load(folder, model, optimizer)
    with torch.no_grad():  # The working weights must equal the stored ones.
        output = model(torch.ones(2, WIDTH, device=device()))
    return copy.deepcopy((output, model.state_dict(), optimizer.state_dict()["state"]))


@pytest.mark.parametrize(
    ("precision", "moments"), [("bf16", "fp32"), ("fp32", "fp32"), ("bf16", "int8")]
)
@pytest.mark.parametrize("plan", ["host-resident", "host-streamed"])
def test_no_bit_depends_on_the_route(tmp_path, plan, precision, moments):
    options = {"precision": precision, "moments": moments}
    results = {}
    for name in DEFERRALS:
        with routed(name) as taken:
            results[name] = eventful_run(PLANS[plan] | options, tmp_path)
        unused = {"mixed", "SPLIT" * (moments == "int8"), "prefetched" * (plan != "host-resident")}
        assert taken[name] or name in unused, (name, taken)
    results["on the device"] = eventful_run(PLANS["device-resident"] | options, tmp_path)
    torch.testing.assert_close(results, dict.fromkeys(results, results["WHOLE"]), rtol=0, atol=0)


def test_coupled_weight_decay_is_never_split():
    loop = Loop(optimizer=lambda m: torch.optim.Adam(m.parameters(), 1e-2, weight_decay=0.1))
    with routed("SPLIT") as taken:
        check(CASES["plain"], STREAMED, loop)
    assert taken["WHOLE"] and not taken["SPLIT"]


def two_optimizers(model):
    params = list(model.parameters())
    return [torch.optim.AdamW(part, 1e-2, eps=1e-4) for part in (params[::2], params[1::2])]


@pytest.mark.parametrize("name", ["prefetched", "mixed"])
@pytest.mark.parametrize("options", [RESIDENT, STREAMED], ids=["resident", "streamed"])
def test_other_programs_match_plain_pytorch(name, options):
    odd = replace(CASES["plain"], build=odd_layers)
    with routed(name) as taken:
        check(odd, options | {"chunk_size": 3000}, Loop(optimizer=two_optimizers))
        check(CASES["step_branch"], options, Loop(set_to_none=False))
    assert taken["prefetched"] if options is RESIDENT else taken["WHOLE"]


def test_adapters_on_a_recomputed_llama_keep_their_bits():
    def run():
        torch.manual_seed(0)
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=32, target_modules="all-linear"))
        options = {"precision": "bf16", "activations": "recompute", "chunk_size": 8000}
        _, optimizer = prepare(model, adamw(model), **RESIDENT, **options)
        for step in range(8):
            ids = torch.arange(step, step + 8, device=device())[None]
            model(input_ids=ids, labels=ids).loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return copy.deepcopy(model.state_dict())

    plain = run()
    with routed("mixed") as taken:
        torch.testing.assert_close(run(), plain, rtol=0, atol=0)
    assert taken["handed"]


def check_on_ranks():
    for options in (RESIDENT, STREAMED):
        with routed("mixed") as taken:
            check(replace(CASES["plain"], build=odd_layers), options | {"chunk_size": 3000})
        assert taken["SPLIT"] and not taken["handed"]


def test_several_ranks_split_their_updates_and_leave_the_gpu_out(ranks):
    on_ranks(ranks, 2, check_on_ranks)


def layers(width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(6)))


def backward(model):
    model(torch.ones(2, model[0].in_features, device=device())).square().mean().backward()


def take_step(model, optimizer, micro_batches=1):
    for _ in range(micro_batches):
        backward(model)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.gpu
@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["SPLIT", "GPU", "WRITTEN_BACK", "prefetched"])
def test_slices_of_full_size_give_the_bits_of_state_on_the_device(name, moments):
    def run(plan):
        model = layers(4000)
        _, optimizer = prepare(model, adamw(model), precision="bf16", moments=moments, **plan)
        for _ in range(10):
            take_step(model, optimizer, 2)
        return model.state_dict(), optimizer.state_dict()["state"]

    on_device, sizes = run(PLANS["device-resident"]), gpu_assisted_update.SLICE_NUMEL
    with (
        routed(name) as taken,
        mock.patch.object(host_update, "TASK_NUMEL", sizes // 2),
        mock.patch.object(gpu_assisted_update, "SLICE_NUMEL", sizes),
    ):
        for plan in (RESIDENT, STREAMED):
            torch.testing.assert_close(run(plan), on_device, rtol=0, atol=0)
    assert taken[name] or (name, moments) == ("SPLIT", "int8")


def test_any_models_forward_takes_the_prefetched_memory_back():
    with routed("prefetched"):
        model, other = layers(32), layers(32)
        _, optimizer = prepare(model, adamw(model), **RESIDENT)
        prepare(other)
        prefetch = engine_of(model, "").update_schedule.prefetch
        for caller in (model, other):
            take_step(model, optimizer, 2)
            assert not prefetch.nbytes
            backward(model)
            assert not prefetch.nbytes
            backward(model)
            assert prefetch.nbytes
            with torch.no_grad():
                caller(torch.ones(2, 32, device=device()))
            assert not prefetch.nbytes
            optimizer.step()


def test_only_the_first_optimizer_to_step_has_its_state_prefetched():
    with routed("prefetched") as taken:
        model = layers(32)
        _, optimizers = prepare(model, two_optimizers(model)[::-1], **RESIDENT)
        for _ in range(3):
            backward(model)
            backward(model)
            copies, taken["prefetched"] = (
                len(engine_of(model, "").update_schedule.prefetch._copies),
                0,
            )
            for optimizer in optimizers:
                optimizer.step()
    assert taken["prefetched"] == copies > 0


def test_a_dropped_model_frees_its_state_with_no_garbage_collection():
    with routed("GPU"):
        model = layers(32)
        optimizer = prepare(model, adamw(model), **RESIDENT)[1]
        for _ in range(3):
            take_step(model, optimizer)
        shard = engine_of(model, "").chunks[0].shard
        shard.wait_for_update()
        moment = weakref.ref(shard.optimizer_state["exp_avg"])
        gc.collect()
        gc.disable()
        try:
            del model, optimizer, shard
            deadline = time.monotonic() + 5  # A thread may still be leaving its last task.
            while moment() is not None and time.monotonic() < deadline:
                time.sleep(0.01)
            assert moment() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("name", ["GPU", "WRITTEN_BACK"])
def test_a_failure_on_the_device_reaches_the_caller(name):
    fail = mock.Mock(side_effect=RuntimeError("pretend"))
    with routed(name), mock.patch.object(gpu_assisted_update, "_step_in_buffer", fail):
        model = layers(32)
        _, optimizer = prepare(model, adamw(model), chunk_size=5000, **STREAMED)
        with pytest.raises(RuntimeError, match="pretend"):
            for _ in range(20):
                take_step(model, optimizer)


def test_memory_that_cannot_be_pinned_is_left_to_the_host():
    with (
        routed("mixed") as taken,
        mock.patch.object(host, "_LEAST_MAPPED_BYTES", 1),
        mock.patch.object(PinnedPool, "pin_in_place", lambda *_: False),
    ):
        check(replace(CASES["plain"], build=odd_layers), RESIDENT | {"chunk_size": 3000})
    assert taken[Route.SPLIT.name] and not taken["handed"]


@pytest.mark.gpu
def test_a_refusal_to_pin_leaves_the_gpu_usable():
    pins = PinnedPool(torch.zeros(1, device="cuda").device, TotalLedger())
    buffer = host.host_zeros(1 << 22, torch.uint8)
    torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
    assert not pins.pin_in_place(buffer, pins)  # CUDA refuses to register a range twice.
    assert torch.ones(3, device="cuda").sum() == 3
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
    assert (
        pins.pin_in_place(buffer.fill_(7)[5:9], pins) and buffer.is_pinned() and buffer.min() == 7
    )
    pins.unpin(pins)
    assert not buffer.is_pinned()
