import random

import pytest

from overbrim.planner.packing import Item, pack, padding_bytes, search_chunk_bytes


def random_items(seed):
    draw = random.Random(seed)
    kinds = [(2, "half"), (2, "frozen"), (4, "single")]
    sizes = (draw.randint(1, 10 ** draw.randint(1, 6)) for _ in range(draw.randint(1, 60)))
    return [Item(numel, *draw.choice(kinds)) for numel in sizes]


@pytest.mark.parametrize("shards", [1, 3, 8])
@pytest.mark.parametrize("chunk_bytes", [1, 1000, 1 << 20, 1 << 40])
def test_every_tensor_gets_room_of_its_own_among_its_kind(chunk_bytes, shards):
    for seed in range(20):
        items = random_items(seed)
        packs = pack(items, chunk_bytes, shards)
        assert sorted(i for each in packs for i in each.items) == list(range(len(items)))
        assert [each.items[0] for each in packs] == sorted(each.items[0] for each in packs)
        for each in packs:
            held = [items[index] for index in each.items]
            ends = [offset + item.numel for offset, item in zip(each.offsets, held, strict=True)]
            assert all(map(int.__le__, ends, (*each.offsets[1:], each.numel)))
            assert len({item.kind for item in held}) == 1
            assert each.numel % shards == 0
            assert all(offset % 16 == 0 for offset in each.offsets)
            assert len(held) == 1 or ends[-1] * held[0].itemsize <= chunk_bytes


def test_norms_between_large_tensors_share_one_chunk():
    items = [Item(numel, 2, None) for numel in [1 << 20, 64] * 10]
    packs = pack(items, 2 << 20, 1)
    assert len(packs) == 11
    assert packs[1].items == tuple(range(1, 20, 2))


def test_the_search_finds_a_size_that_tensors_fill():
    items = [Item(3 << 22, 2, None)] * 120  # 24 MiB each, so 64 MiB would be a quarter empty
    assert padding_bytes(items, search_chunk_bytes(items, 80 << 30)) == 0


@pytest.mark.parametrize("device_bytes", [1 << 16, 1 << 24, 1 << 36])
def test_the_search_leaves_room_for_several_chunks(device_bytes):
    for seed in range(10):
        assert 0 < search_chunk_bytes(random_items(seed), device_bytes) <= device_bytes // 8
