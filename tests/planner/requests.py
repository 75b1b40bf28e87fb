"""Random requests and profiles, and an account of a plan's bytes that shares no code with it."""

import random

from overbrim.placement import Tier
from overbrim.planner.activation_profile import Block, Profile
from overbrim.planner.request import ChunkCost, Request

MIB, GIB = 1 << 20, 1 << 30


def random_request(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 200) * MIB for _ in range(draw.randint(1, 30))]
    frozen_share = draw.choice([0, 0, 0.5])
    trained = [size * (draw.random() >= frozen_share) for size in sizes]
    chunks = [ChunkCost(size, grad, 6 * grad) for size, grad in zip(sizes, trained, strict=True)]
    total, shards = 7 * sum(sizes), draw.choice([1, 1, 2, 8])
    return Request(
        chunks=chunks,
        together_bytes=max(sizes),
        device_bytes=int(total * draw.uniform(0.05, 1.3) / shards) + draw.randint(0, 3) * GIB,
        host_bytes=int(total * draw.uniform(0.05, 1.3) / shards),
        shards=shards,
        ranks=shards * draw.choice([1, 1, 2]),
        state=draw.choice(["auto", "auto", "auto", "device", "host"]),
        weights=draw.choice(["auto", "auto", "auto", "resident", "streamed"]),
        block_grad_bytes=sum(trained[: draw.randint(0, 6)]),
        accumulates=draw.random() < 0.5,
    )


def random_profile(seed):
    draw = random.Random(-seed)
    count, input_bytes = draw.randint(0, 12), draw.randint(1, 40) * MIB
    block = Block(draw.randint(2, 20) * input_bytes, input_bytes, draw.uniform(0.001, 0.02))
    forward_seconds = count * block.forward_seconds + 0.01
    return Profile(
        base_bytes=count * input_bytes + block.saved_bytes + draw.randint(0, 500) * MIB,
        blocks=(block,) * count,
        forward_seconds=forward_seconds,
        backward_seconds=2 * forward_seconds,
        micro_batches=draw.choice([1, 4]),
    )


def bytes_by_tier(request, plan):
    used = {Tier.DEVICE: plan.window_bytes + plan.transit_bytes + plan.scratch_bytes, Tier.HOST: 0}
    for chunk, at in zip(request.chunks, plan.placements, strict=True):
        used[Tier.DEVICE] += chunk.weight_bytes * at.resident
        alone_on_device = at.tier is Tier.DEVICE and request.ranks == 1
        second_copy = not at.resident or (chunk.state_bytes > 0 and not alone_on_device)
        used[at.tier] += (chunk.state_bytes + chunk.weight_bytes * second_copy) // request.shards
    return used[Tier.DEVICE], used[Tier.HOST]


def assert_obeys(request, plan):
    for chunk, at in zip(request.chunks, plan.placements, strict=True):
        if request.state != "auto" and chunk.state_bytes:
            assert at.tier.value == request.state
        if request.weights != "auto":
            assert at.resident == (request.weights == "resident")
        if not at.resident:
            assert plan.window_bytes >= request.together_bytes
