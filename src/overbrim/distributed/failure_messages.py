"""Error messages that say which rank waited for what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from overbrim.distributed.agreement import Message, OpKind, Status
from overbrim.distributed.mesh import Mesh, name_ranks

_BEHIND_A_COLLECTIVE = (
    "Behind a collective of the program's own, .cpu() or a kernel's first use holds up all of a "
    "rank's threads, so after uneven work follow yours with .item() or a stream's synchronize()"
)


def describe_deadlock(mesh: Mesh, messages: Sequence[Message]) -> str:
    doing: defaultdict[str, list[int]] = defaultdict(list)
    for rank, message in zip(mesh.members, messages, strict=True):
        if message.blocked_on:
            doing[f"waited for {message.call}"].append(rank)
        elif message.call:
            stuck = "its GPU, which may be in a collective of the program's own"
            doing[f"waited before {message.call} for {stuck}"].append(rank)
        elif Status.CLOSING in message.status:
            doing["had ended or dropped the model"].append(rank)
        else:
            doing["did not arrive (stalled, or busy outside Overbrim)"].append(rank)
    summary = "; ".join(f"{name_ranks(ranks)} {what}" for what, ranks in doing.items())
    advice = "Make each collective call on every rank, in the same order"
    if any(m.waits_to(OpKind.DISCARD) for m in messages) and all(m.blocked_on for m in messages):
        advice = "Gradients are shared, so zero_grad, and any retry, must happen on every rank"
    if any(Status.TIMED_OUT in message.status for message in messages):
        return (
            f"It timed out after {mesh.timeout_seconds:g} s: {summary}. {advice}, or raise "
            "Config.timeout if a rank is merely slow."
        )
    return f"The wait could only have timed out: {summary}. {advice}."


def describe_break(mesh: Mesh, detail: str) -> str:
    missing = mesh.missing()
    who = name_ranks(missing) if missing else "another rank"
    what = "died or lost its connection"
    if "timed out" in detail.lower():
        what = f"stalled: it timed out after {mesh.timeout_seconds:g} s (Config.timeout)"
        if mesh.world.on_gpus:
            what += f". {_BEHIND_A_COLLECTIVE}"
    return f"It waited for {who}, which {what}. Look at the log there. Detail: {detail}"
