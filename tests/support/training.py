"""Train a case plainly and through Overbrim, and compare."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist

import overbrim
from overbrim.engine.preparation.api import engine_of
from tests.support.late import late_transfers
from tests.support.training_cases import device

STREAMED = {"state": "host", "weights": "streamed"}
PLANS = {
    f"{state}-{weights}": {"state": state, "weights": weights}
    for state in ("device", "host")
    for weights in ("resident", "streamed")
}
# The files have no names, so all tests can share a folder.
STATE_ON_DISK = {"state": "disk", "disk_dir": tempfile.gettempdir()}
# The host has room for one buffer, and for nothing else.
ALL_ON_DISK = STATE_ON_DISK | {"weights": "streamed", "host_memory": "40KiB"}


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def on_ranks(ranks, count, function, *args, **kwargs):
    """One rank means this process, with no process group at all."""
    if count == 1:
        return [function(*args, **kwargs)]
    return ranks(count).run(function, *args, **kwargs)


@contextmanager
def no_whole_copies():
    """Forbid what every whole state dict is built from. A rank serves the others' reads with it."""
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    barrier()
    with mock.patch("overbrim.chunks.chunk.Slot.assemble", side_effect=AssertionError):
        yield
    barrier()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1, eps=1e-4)


def prepare(model, optimizer=None, **options):
    torch.backends.cudnn.allow_tf32 = False
    options = {"precision": "fp32", "timeout": 60} | options
    with late_transfers():
        return overbrim.prepare(model, optimizer, overbrim.Config(**options))


def working_dtypes(model):
    """Return the dtype in which forward uses each parameter, by name."""
    engine = engine_of(model, "")
    slots = {name: engine.slot_of(param) or param for name, param in model.named_parameters()}
    return {name: getattr(slot, "chunk", slot).dtype for name, slot in slots.items()}


@dataclass
class Loop:
    steps: int = 4
    accumulate: int = 2
    max_norm: float | None = 0.1
    optimizer: object = adamw
    zero_through_model: bool = False
    set_to_none: bool = True


@dataclass
class Run:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    stats: object = None


def train(case, loop, options=None):
    """With no options, be the reference: one plain model that averages all ranks' losses."""
    rank, count = place()
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(rank if options else 0)  # prepare must start all ranks from rank 0's weights
    model = case.build()
    if options is None:
        model.to(device())
    optimizers = loop.optimizer(model)
    if options is not None:
        model, optimizers = prepare(model, optimizers, **options)
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    players = range(count) if options is None else [rank]
    generators = {player: torch.Generator().manual_seed(100 + player) for player in players}

    run = Run()
    for step in range(loop.steps):
        for _ in range(loop.accumulate):
            for player in players:
                loss = case.loss(model, generators[player], step, player)
                (loss / loop.accumulate / len(players)).backward()
                if player == rank:
                    run.losses.append(loss.item())
        if loop.max_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), loop.max_norm)
            run.norms.append(norm.item())
        for optimizer in optimizers:
            optimizer.step()
        for owner in [model] if loop.zero_through_model else optimizers:
            owner.zero_grad(set_to_none=loop.set_to_none)
    state = model.state_dict()
    run.weights = {name: state[name].cpu() for name, _ in model.named_parameters()}
    run.stats = None if options is None else overbrim.stats(model)
    return run


def assert_same(ours, plain, tolerance=1e-5):
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(ours.losses, plain.losses, **close)
    torch.testing.assert_close(ours.norms, plain.norms, **close)
    torch.testing.assert_close(ours.weights, plain.weights, **close)


def check(case, options, loop=None):
    """Assert that Overbrim gives plain PyTorch's result on this rank; return its run."""
    loop = loop or Loop()
    ours = train(case, loop, options)
    assert_same(ours, train(case, loop))
    return ours
