"""Check the decode kernel against SDPA's arithmetic on a whole cache."""

import types

import torch
import torch.nn.functional as F

from overbrim.kernels import decode_attention
from overbrim.ops.decoding.cache_buffers import CacheBuffers, new_table

# Rows, heads, key heads, the sizes of keys and values, cached tokens, the window, and sinks.
SHAPES = [(2, 4, 2, 16, 16, 70, 0, False), (1, 3, 1, 24, 8, 90, 37, True)]
LARGE_SHAPES = [(32, 32, 8, 128, 128, 300, 0, False), (1, 64, 8, 64, 64, 5000, 128, True)]
LARGE_SHAPES += [(3, 8, 1, 512, 512, 700, 0, False), (40, 8, 8, 256, 256, 1, 0, True)]


def check(shape, dtype, where, key_dtype=None):
    rows, heads, key_heads, key_size, value_size, length, window, has_sinks = shape
    torch.manual_seed(0)
    query = torch.randn(rows, heads, 1, key_size, device=where).to(dtype)
    keys = torch.randn(rows, key_heads, length + 1, key_size, device=where).to(key_dtype or dtype)
    values = torch.randn(rows, key_heads, length + 1, value_size, device=where).to(dtype)
    sinks = torch.randn(heads, device=where) if has_sinks else None
    mask = torch.rand(rows, length + 1, device=where) > 0.3
    mask[0, : length * 3 // 4], mask[:, -1] = False, True

    layer = types.SimpleNamespace(keys=keys[:, :, :-1], values=values[:, :, :-1], is_sliding=False)
    layer.get_seq_length, buffers, table = lambda: length, CacheBuffers(0), new_table([layer])
    buffers.write_table(table, [layer], mask)
    token = (x[:, :, -1:].contiguous() for x in (keys, values))
    ours = decode_attention(query, *token, sinks, table, table[0], window, 0.1)
    buffers.commit([layer])
    assert torch.equal(layer.keys, keys) and torch.equal(layer.values, values)

    mask[:, : -window or 0] = False
    keys, values = (
        x.to(dtype).double().repeat_interleave(heads // key_heads, 1) for x in (keys, values)
    )
    scores = (query.double() @ keys.mT * 0.1).masked_fill(~mask[:, None, None], -torch.inf)
    scores = F.pad(scores, (0, 1), value=-torch.inf)
    if has_sinks:
        scores[..., 0, -1] = sinks
    wanted = (scores.softmax(-1)[..., :-1] @ values).transpose(1, 2)
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    assert ours.dtype == dtype
    torch.testing.assert_close(ours.double(), wanted, rtol=tolerance, atol=tolerance)
