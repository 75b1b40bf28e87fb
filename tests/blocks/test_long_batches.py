"""Tiled parts, spilled inputs, and batches that are planned or refused from their shape."""

import contextvars
import copy
import queue
import random
import re
import threading
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import overbrim
from overbrim.blocks import tiling
from overbrim.memory.activation_store import ActivationStore
from overbrim.memory.disk import Disk
from overbrim.ops.attention import masks
from overbrim.planner import block_plan
from tests.blocks.test_compiling import (
    checkpointing_llama,
    hooked_between_forwards,
    lora_llama,
)
from tests.support import models
from tests.support.disks import file_size_limit
from tests.support.late import late_transfers
from tests.support.metered import on_cpu, small_gpu
from tests.support.small_sizes import fusing_small_losses
from tests.support.training import STREAMED, Loop, adamw, check, on_ranks, prepare
from tests.support.training_cases import Case, device


@contextmanager
def small_tiles(rows=4, *, always=True):
    """Yield a list of the parts that ran tiled."""
    parts, real = [], tiling._Tiled.apply
    sizes = {"CPU_BYTES": 0, "TILED_SHARE": 0} if always else {}
    with (
        mock.patch.multiple(block_plan, TILE_ROWS=rows, **sizes),
        mock.patch.object(masks, "LONG_ROW", 2 * rows),
        mock.patch.object(tiling._Tiled, "apply", lambda *a: parts.append(a[0].part) or real(*a)),
    ):
        yield parts


def spilling(everything):
    begin = ActivationStore.begin_forward

    def planned(store):
        store.planned_spill_bytes = everything << 30
        begin(store)

    return mock.patch.object(ActivationStore, "begin_forward", planned)


def _loss(model, generator, step, rank):
    ids = models.tokens(generator, 7 + 4 * rank)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def _train(build, options, spill):
    with (
        small_tiles() as parts,
        fusing_small_losses(),
        spilling(spill),
        late_transfers(),
        mock.patch.object(Disk, "read", autospec=True, side_effect=Disk.read) as reads,
    ):
        check(Case("", "", build, _loss), options, Loop(steps=2, accumulate=1))
    return {type(part).__name__ for part in parts}, reads.call_count > 0


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("build", "mode", "count", "part"),
    [
        (models.llama, "recompute", 1, "LlamaMLP"),
        (models.llama, "spill", 2, "LlamaMLP"),
        (lora_llama, "spill", 1, "LlamaMLP"),
        (checkpointing_llama, "offload", 1, "LlamaMLP"),
        (models.gpt2, "offload", 1, "GPT2MLP"),
        (models.MODELS["mixtral"].build, "offload", 2, "MixtralRMSNorm"),
    ],
)
def test_tiled_runs_are_plain_pytorchs(ranks, tmp_path, build, mode, count, part):
    options = STREAMED | {"activations": mode.replace("spill", "offload"), "disk_dir": tmp_path}
    for parts, spilled in on_ranks(ranks, count, _train, build, options, mode == "spill"):
        assert part in parts and spilled == (mode == "spill")


class _NormalizedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad / grad.norm())


def _counting(part, x):
    part.calls += 1
    return x * part.calls


def _hooked(part, x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad / grad.norm())
    return x


def _halving(part, x):
    part.down.weight.data = part.down.weight.detach() / 2
    return x


SIDE, LOCAL, ELSEWHERE = (
    contextvars.ContextVar("side", default=None),
    threading.local(),
    queue.Queue(),
)


def _in_context(part, x):
    SIDE.set(x)
    return x


def _in_thread(part, x):
    LOCAL.calls += 1
    return x * LOCAL.calls


def _in_queue(part, x):
    ELSEWHERE.queue.clear()
    ELSEWHERE.put(x)
    return x


def _logging(part, x):
    part.log.append(x.size(1))
    return x


INSIDES = {
    "token-wise": lambda part, x: x.softmax(-1) * torch.cat(x.chunk(2, -1)[::-1], -1),
    "shift": lambda part, x: x.roll(1, 1),
    "mean": lambda part, x: x - x.mean(1, keepdim=True),
    "positions": lambda part, x: x + torch.arange(x.size(1), device=x.device)[:, None],
    "length": lambda part, x: x / x.size(1),
    "length as a tensor": lambda part, x: x * torch.tensor(float(x.size(1))),
    "operand by length": lambda part, x: x * [x.sin(), x.cos()][x.size(1) > 10],
    "buffer by length": lambda part, x: x * (part.one if x.size(1) > 10 else part.two),
    "long log": _logging,
    "only when long": lambda part, x: x * 2 if x.size(1) > 10 else x,
    "by value": lambda part, x: x.cumsum(1) if x.abs().max() > 0 else x,
    "reshaped": lambda part, x: x.view(2, x.size(2), -1).softmax(-1).view_as(x),
    "dropout": lambda part, x: nn.functional.dropout(x, 0.5),
    "coin": lambda part, x: x * (1 + (random.random() < 0.5)),
    "counter": _counting,
    "own backward": lambda part, x: _NormalizedGradient.apply(x),
    "tensor hook": _hooked,
    "assigned weight": _halving,
    "context variable": _in_context,
    "thread-local": _in_thread,
    "library's object": _in_queue,
    "checkpoint": lambda part, x: checkpoint(torch.tanh, x, use_reentrant=False),
    "reentrant checkpoint": lambda part, x: checkpoint(torch.tanh, x, use_reentrant=True),
    "our checkpoint": lambda part, x: overbrim.recompute(torch.tanh, x),
}


class Part(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.up, self.down, self.inside, self.calls = nn.Linear(4, 8), nn.Linear(8, 4), inside, 0
        self.one, self.two = nn.Buffer(torch.ones(8)), nn.Buffer(torch.full((8,), 2.0))
        self.log = [0] * 5000

    def names_the_local(self):
        return LOCAL

    def forward(self, x):
        return self.down(INSIDES[self.inside](self, self.up(x)))


class Block(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.part = Part(inside)

    def forward(self, x):
        return x + self.part(x)


def _pair(inside, **options):
    torch.manual_seed(0)
    plain = nn.Sequential(Block(inside), Block(inside)).to(device())
    ours = copy.deepcopy(plain)
    return plain, prepare(ours, adamw(ours), **{"activations": "recompute"} | options)[0]


def _results(model):
    torch.manual_seed(1)
    random.seed(1)
    model.zero_grad()
    SIDE.set(None), ELSEWHERE.queue.clear()
    LOCAL.calls = 0
    loss = model(torch.randn(2, 13, 4, device=device())).square().mean()
    left = SIDE.get(), list(ELSEWHERE.queue)
    loss.backward()
    counts = model[0].part.calls, LOCAL.calls, model[0].part.log[5000:]
    return [p.grad.clone() for p in model.parameters()], left, counts, random.random()


@pytest.mark.any_device
@pytest.mark.parametrize("inside", INSIDES)
def test_only_a_part_that_treats_each_token_alone_is_tiled(inside):
    plain, ours = _pair(inside)
    with small_tiles() as parts:
        torch.testing.assert_close(_results(ours), _results(plain))
    assert bool(parts) == (inside == "token-wise")


@pytest.mark.any_device
def test_a_part_in_fp32_is_tiled_under_autocast():
    x = torch.randn(2, 13, 4, device=device(), requires_grad=True)
    plain, ours = _pair("token-wise")
    with small_tiles() as parts, torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(ours(x), plain(x))
    assert len(parts) == 2


def _keeps_in_evaluation(part, x):
    if not torch.is_grad_enabled():
        part.calls = x
    return x


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("inside", "tiled"),
    [
        (_keeps_in_evaluation, False),
        (lambda part, x: x if x.requires_grad else x - x.mean(1, keepdim=True), False),
        (lambda part, x: x if x.requires_grad else x * 2, True),
    ],
)
def test_a_part_is_checked_as_it_runs_without_gradients(inside, tiled):
    x = torch.randn(2, 13, 4, device=device())
    with small_tiles() as parts, mock.patch.dict(INSIDES, own=inside), torch.no_grad():
        torch.testing.assert_close(*[(m(x), m[0].part.calls) for m in _pair("own")])
    assert bool(parts) == tiled


@pytest.mark.any_device
@pytest.mark.parametrize("wrap", [partial(checkpoint, use_reentrant=False), overbrim.recompute])
@pytest.mark.parametrize("owner", [Block, Part])
def test_a_part_that_is_checkpointed_as_a_whole_is_not_tiled(owner, wrap):
    (plain, ours), forward = _pair("token-wise", **STREAMED), owner.forward
    with (
        small_tiles() as parts,
        mock.patch.object(owner, "forward", lambda self, x: wrap(partial(forward, self), x)),
    ):
        torch.testing.assert_close(_results(ours), _results(plain))
    assert not parts


@pytest.mark.any_device
def test_a_recomputation_sees_the_context_of_its_forward_and_leaves_no_trace():
    class Scaled(Block):
        def forward(self, x):
            SIDE.set(SIDE.get() + 1)
            return super().forward(x * SIDE.get())

    def gradients(model):
        SIDE.set(1)
        loss = model(torch.ones(2, 4, device=device())).square().sum()
        SIDE.set(7)
        loss.backward()
        return [p.grad.clone() for p in model.parameters()], SIDE.get()

    plain = nn.Sequential(Scaled("token-wise"), Scaled("token-wise")).to(device())
    ours = copy.deepcopy(plain)
    prepare(ours, adamw(ours), activations="recompute")
    torch.testing.assert_close(gradients(ours), gradients(plain))


def test_hooks_see_whole_tensors_once_and_second_derivatives_hold():
    seen, results = [], []
    with small_tiles() as parts:
        for model in _pair("token-wise"):
            model[0].part.up.register_forward_hook(lambda m, args, out: seen.append(out.shape))
            x = torch.ones(2, 13, 4, device=device()).cumsum(1).requires_grad_()
            (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            slope.square().mean().backward()
            model[1].part.up.weight.register_hook(lambda grad: seen.append(grad.shape))
            results.append([p.grad.clone() for p in model.parameters()])
            _results(model)
    torch.testing.assert_close(*results)
    assert seen[:3] == seen[3:] and set(parts) == {model[1].part}


@pytest.mark.parametrize("checkpoint", [None, "reentrant", "saved tensors"])
def test_each_pending_forward_is_recomputed_as_it_ran(checkpoint):
    x = torch.randn(2, 13, 4, device=device(), requires_grad=True)
    with small_tiles() as parts:
        both = _pair("token-wise")
        results = [hooked_between_forwards(m, m[1].part.up, x, checkpoint) for m in both]
    torch.testing.assert_close(*results)
    assert both[1][1].part in parts


@pytest.mark.any_device
def test_tiles_are_not_recomputed_from_edited_weights():
    model = _pair("token-wise", precision="bf16")[1]
    with small_tiles():
        x = torch.ones(2, 13, 4, device=device())
        loss = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).float().sum()
        model[1].part.up.weight.data.mul_(2)
        with pytest.raises(overbrim.Unsupported, match=r"Part.*between forward and backward"):
            loss.backward()


def test_a_full_disk_loses_no_weights(tmp_path):
    plain, ours = _pair("token-wise", activations="offload", disk_dir=tmp_path)
    with spilling(True):
        with file_size_limit(0), pytest.raises(overbrim.DiskError, match="activations"):
            _results(ours)
        torch.testing.assert_close(_results(ours), _results(plain))


@contextmanager
def _on_a_small_gpu(capacity, **options):
    """Yield a function that trains one step beside plain PyTorch, and returns the state's place."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": models.VOCAB}
    plain = hf.MistralForCausalLM(hf.MistralConfig(**sizes, sliding_window=16, use_cache=False))
    model, plain_optimizer = copy.deepcopy(plain), adamw(plain)
    with (
        small_gpu(capacity) as allocator,
        small_tiles(64, always=False),
        fusing_small_losses(1 << 13),
    ):
        config = overbrim.Config(device_memory=capacity, **options)
        _, optimizer = overbrim.prepare(model, adamw(model), config)

        def step(length):
            ids = torch.randint(models.VOCAB, (1, length))
            allocator.highest = before = allocator.current
            with allocator:
                model(input_ids=ids, labels=ids).loss.backward()
            rise_bytes = allocator.highest - before
            plain(input_ids=ids, labels=ids).loss.backward()
            for each in optimizer, plain_optimizer:
                each.step()
                each.zero_grad()
            return overbrim.stats(model).host_bytes, rise_bytes

        yield step
        assert allocator.failures == 0
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


@on_cpu
def test_a_batch_that_is_too_long_is_refused_and_the_longest_one_trains():
    with _on_a_small_gpu(3 << 20, host_memory=3 << 20) as step:
        short_bytes = step(16)[0]
        with pytest.raises(overbrim.DoesNotFit, match="raise device_memory") as refusal:
            step(20_000)
        longest = re.search(r"would fit is 1 x ([\d,]+)", str(refusal.value))[1]
        assert step(int(longest.replace(",", "")))[0] > short_bytes
        assert [step(16)[0] for _ in range(4)][-1] == short_bytes


@on_cpu
@pytest.mark.parametrize("capacity", [2 << 20, 1200 << 10], ids=["roomy", "under the estimate"])
def test_a_first_batch_fits_when_a_frozen_embedding_keeps_the_stream_in_fp32(capacity):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 16}
    model = models.llama(**sizes, num_attention_heads=4, num_key_value_heads=1)
    trained = [p for name, p in model.named_parameters() if "v_proj" in name]
    for param in set(model.parameters()).difference(trained):
        param.requires_grad_(False)
    ids = torch.randint(models.VOCAB, (8, 80))
    with (
        small_gpu(capacity) as allocator,
        small_tiles(128, always=False),
        fusing_small_losses(1 << 13),
    ):
        config = overbrim.Config(precision="bf16", device_memory=capacity)
        overbrim.prepare(model, torch.optim.AdamW(trained), config)
        with allocator:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        assert allocator.failures == 0 and all(param.grad.norm() > 0 for param in trained)


@on_cpu
def test_inputs_spill_when_the_host_has_no_room_for_them(tmp_path):
    with (
        _on_a_small_gpu(3 << 20, host_memory=900 << 10, disk_dir=tmp_path) as step,
        mock.patch.object(Disk, "empty", autospec=True, side_effect=Disk.empty) as spilled,
    ):
        step(1000)
    assert spilled.called


@on_cpu
def test_ten_times_the_length_takes_at_most_ten_times_the_memory():
    rises = []
    for length in 200, 2000:
        with _on_a_small_gpu(1 << 30, activations="recompute") as step:
            rises.append(step(length)[1])
    assert rises[1] < 10.5 * rises[0]
