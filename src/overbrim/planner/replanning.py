"""When to make a new plan, and for which profile. Every rule is a pure function of plain data.

The first step is cautious: state is offloaded to fit an estimate of the batch, and blocks are
recomputed as soon as they take much of the free memory. A long batch is planned from its shape for
one step. From then on the plan changes only when a batch grows, batches stay far smaller, memory
runs short, the number of micro-batches changes, or a guess proves too large.

Before a forward each rank decides alone (``decide_forward``). At the end of a step the ranks
exchange a ``Vote``, and if one calls for it a ``Report``, so that all plan for the same profile.

A batch's *size* is a number that grows as its activations do: for tokens, the inputs' elements.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from overbrim.planner.activation_profile import Mode, Profile, grown, peak_bytes

# The shares of free memory past which a block of the first step is recomputed, and offloaded.
_CAUTIOUS_KEEP, _CAUTIOUS_RECOMPUTE = 0.35, 0.5
# A plan must leave activations this factor of room. It is less than the planner's margin, so that
# a fresh plan is not replaced at once.
_LEAST_ROOM = 1.02
# Plan for this factor more than a batch that has grown, or than the free memory that ran out.
_GROWTH_HEADROOM, _AFTER_OUT_OF_MEMORY = 1.1, 1.5
# A guess is replaced if the trace shows that it needed less than this share of its memory.
_TOO_LOOSE = 0.8


class Trace(NamedTuple):
    """What the tracer saw since it last restarted."""

    size: int  # of the largest batch
    profile: Profile
    indices: tuple[int, ...]  # of the model's blocks, one for each of ``profile.blocks``


@dataclass(frozen=True, kw_only=True)
class Basis:
    """What a plan was made for. ``profile`` is None until a step has been planned."""

    profile: Profile | None = None
    indices: tuple[int, ...] = ()
    size: int = 0
    guessed: bool = False  # the profile is a prediction, which the step's trace will check
    from_shape: bool = False  # it is the estimate of a long batch, which that trace will replace
    tiled: bool = False  # it assumes tiled blocks
    modes: Mapping[int, Mode] = field(default_factory=dict)  # that the plan gave, by block index

    def has_room(self, profile: Profile, free_bytes: int) -> bool:
        """Would ``profile``, which has the planned blocks, fit under the planned modes?"""
        modes = [self.modes[index] for index in self.indices]
        return peak_bytes(profile, modes) * _LEAST_ROOM <= free_bytes


@dataclass(frozen=True, kw_only=True)
class Forward:
    """The facts as a forward with gradients begins."""

    size: int
    device_bytes: int  # for model state and activations
    free_bytes: int  # what the plan in force leaves of them for activations
    graph_pending: bool = False  # an earlier forward still awaits its backward
    # If the device has run out of memory since the last forward or update, the trace so far.
    failed: Trace | None = None
    # If the batch is long, and larger than the planned one, its estimate from shapes.
    long: Profile | None = None
    tiled: bool = False  # that estimate is for tiled blocks
    # Before the first plan: the batch's estimated peak, if it is the highest so far.
    estimated_bytes: int = 0


class Proposal(NamedTuple):
    """Plan for ``profile``. If that plan is adopted, ``basis`` describes it."""

    profile: Profile
    basis: Basis


def decide_forward(basis: Basis, forward: Forward) -> Proposal | None:
    """Return what to plan for before this forward, or None to keep the plan."""
    size = forward.size
    if forward.long is not None:
        if basis.profile and size <= 2 * basis.size and forward.tiled == basis.tiled:
            return _for_growth(basis, forward)
        # The trace of a far shorter batch, or of an untiled one, says less than the shape does.
        indices = tuple(range(len(forward.long.blocks)))
        new = Basis(indices=indices, size=size, guessed=True, from_shape=True, tiled=forward.tiled)
        return _propose(new, forward.long)
    if forward.failed is not None:
        base_bytes = int(forward.free_bytes * _AFTER_OUT_OF_MEMORY)
        indices = basis.indices if basis.profile else forward.failed.indices
        new = replace(basis, indices=indices, size=max(size, basis.size), guessed=False)
        return _propose(
            new, replace(basis.profile or forward.failed.profile, base_bytes=base_bytes)
        )
    if 0 < basis.size < size and not forward.graph_pending:
        return _for_growth(basis, forward)
    if forward.estimated_bytes > max(forward.free_bytes, 0):
        # This only makes room. The blocks' modes stay cautious until the step has been traced.
        base_bytes = min(forward.estimated_bytes, forward.device_bytes)
        return Proposal(Profile(base_bytes=base_bytes), basis)
    return None


def _for_growth(basis: Basis, forward: Forward) -> Proposal | None:
    """Scale the planned profile to a larger batch, and propose it unless the plan has the room."""
    assert basis.profile is not None
    factor = forward.size / basis.size
    if basis.has_room(grown(basis.profile, factor), forward.free_bytes):
        return None
    new = replace(basis, size=int(forward.size * _GROWTH_HEADROOM), guessed=True)
    return _propose(new, grown(basis.profile, factor * _GROWTH_HEADROOM))


def _propose(basis: Basis, profile: Profile) -> Proposal:
    return Proposal(profile, replace(basis, profile=profile))


def cautious_mode(
    held_bytes: int, saved_bytes: int, free_bytes: int, estimated_bytes: int, floor_bytes: int
) -> Mode:
    """Choose the mode of a block in the first step, which has no plan for its activations.

    ``held_bytes`` of activations exist, and the block would save ``saved_bytes`` more. The step's
    peak is estimated as ``estimated_bytes``, and as ``floor_bytes`` with every block offloaded.
    """
    if held_bytes + saved_bytes <= min(_CAUTIOUS_KEEP * free_bytes, free_bytes - estimated_bytes):
        return Mode.KEEP
    stays = held_bytes <= min(_CAUTIOUS_RECOMPUTE * free_bytes, free_bytes - floor_bytes)
    return Mode.RECOMPUTE if stays else Mode.OFFLOAD


def planned_mode(basis: Basis, index: int, size: float, kept_bytes: int, free_bytes: int) -> Mode:
    """Return a block's planned mode, corrected for a batch that is far smaller, or for low memory.

    ``kept_bytes`` is what all activations would come to if this block were kept.
    """
    assert basis.profile is not None
    # The loss and one block's backward need room after the last block.
    later_bytes = basis.profile.base_bytes - sum(b.input_bytes for b in basis.profile.blocks)
    if 4 * size <= basis.size and kept_bytes + later_bytes // 2 <= _CAUTIOUS_KEEP * free_bytes:
        return Mode.KEEP
    mode = basis.modes.get(index, Mode.KEEP)
    return Mode.RECOMPUTE if mode is Mode.KEEP and kept_bytes + later_bytes > free_bytes else mode


@dataclass(frozen=True, kw_only=True)
class History:
    """What one rank remembers of earlier steps."""

    micro_batches: int = 0  # of the last step that had any
    small_steps: int = 0  # in a row, with batches of at most half the planned size
    # After this many small steps, the plan is made for them. The number then doubles, so that
    # state does not move to and fro.
    patience: int = 4


class Step(NamedTuple):
    """The facts as a step ends."""

    size: int  # of its largest batch
    micro_batches: int
    peak_bytes: int  # of activations, since the tracer restarted
    spare_bytes: int  # of the device, at its fullest in that time
    traced_size: int  # of the largest batch in that time


class Vote(NamedTuple):
    """One rank's reasons to look at the traces."""

    untested: bool = False  # there is no plan for activations, or it rests on a guess
    outdated: bool = False  # memory ran short, or the number of micro-batches has changed
    shrunk: bool = False  # batches have long been far smaller than the planned one


def review(basis: Basis, history: History, step: Step) -> tuple[History, Vote]:
    """Return this rank's history with the step added, and its vote."""
    tight = step.spare_bytes < (_LEAST_ROOM - 1) * step.peak_bytes
    # A new count must come twice in a row, since an epoch's last step often has fewer.
    steady = step.micro_batches == history.micro_batches > 0
    recounted = steady and basis.profile and basis.profile.micro_batches != step.micro_batches
    small_steps = history.small_steps + 1 if 2 * step.size <= basis.size else 0
    vote = Vote(
        untested=basis.profile is None or basis.guessed,
        outdated=bool(tight or recounted),
        shrunk=small_steps >= history.patience and step.traced_size > 0,
    )
    micro_batches = step.micro_batches or history.micro_batches
    return replace(history, micro_batches=micro_batches, small_steps=small_steps), vote


def tally(votes: Sequence[Vote]) -> Vote:
    """Combine the ranks' votes. One rank's need is enough, but shrinking takes them all."""
    untested, outdated, shrunk = zip(*votes, strict=True)
    return Vote(any(untested), any(outdated), all(shrunk))


def heavier(old: Trace | None, new: Trace) -> Trace:
    """Return the trace to plan for, with the newer one's number of micro-batches.

    Another rank may call for a plan when this rank has lately had only small batches.
    """
    if old is None or new.size >= old.size or new.profile.base_bytes > old.profile.base_bytes:
        return new
    return old._replace(profile=replace(old.profile, micro_batches=new.profile.micro_batches))


def still_serves(basis: Basis, trace: Trace, free_bytes: int) -> bool:
    """Is the plan in force neither too tight nor too loose for this trace?"""
    return (
        basis.profile is not None
        and not basis.from_shape
        and trace.indices == basis.indices
        and trace.profile.base_bytes > _TOO_LOOSE * basis.profile.base_bytes
        and basis.has_room(trace.profile, free_bytes)
    )


class Report(NamedTuple):
    """What one rank tells the others once a vote has passed."""

    trace: Trace
    device_bytes: int  # that it can reach
    content: bool  # with the plan in force


def decide_step(reports: Sequence[Report]) -> tuple[Trace, int] | None:
    """Return the trace and the device budget to plan for, or None if every rank is content.

    All ranks plan for the heaviest trace and the least memory, so they gather the same chunks.
    """
    if all(report.content for report in reports):
        return None
    heaviest = max((report.trace for report in reports), key=lambda t: t.profile.base_bytes)
    return heaviest, min(report.device_bytes for report in reports)
