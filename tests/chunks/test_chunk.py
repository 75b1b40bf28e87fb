from unittest import mock

import pytest
import torch
from torch import nn

from overbrim.chunks.chunk import Chunk, Presence, Slot
from overbrim.chunks.storage_format import StorageFormat
from overbrim.distributed.group import Group
from overbrim.platform.torch_private import absence


def chunk_on(rank=0, size=1):
    chunk = Chunk(
        0, 48, StorageFormat.dense(torch.float32, trainable=True), Group(rank, size), resident=False
    )
    for offset, shape in ((0, (3, 7)), (32, (5,))):
        param = nn.Parameter(torch.zeros(shape))
        chunk.slots.append(Slot(str(offset), param, chunk, offset))
    return chunk


def test_illegal_change_of_state_is_caught():
    with pytest.raises(AssertionError, match="ABSENT"):
        chunk_on().move_to(Presence.PRESENT)


def test_pieces_of_all_ranks_make_up_each_parameter():
    whole = torch.arange(48.0)
    for index, slot in enumerate(chunk_on().slots):
        pieces = [whole.chunk(3)[rank][chunk_on(rank, 3).slots[index].piece] for rank in range(3)]
        assert torch.equal(torch.cat(pieces), slot.within(whole).flatten())


def test_view_is_noticed_and_outlives_its_chunk():
    chunk = chunk_on()
    chunk.attach(torch.arange(48.0))
    chunk.bind()
    assert not chunk.has_aliases()
    view = chunk.slots[1].param.detach()[1:3]
    assert chunk.has_aliases()
    chunk.shard = mock.Mock(**{"tiers.device.where": torch.device("cpu")})
    chunk.unbind()
    chunk.detach()
    assert absence.is_absent(chunk.slots[1].param) and view.tolist() == [33, 34]
