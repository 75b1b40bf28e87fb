"""Long padded batches attend with no mask, and give stock's values at the padding too."""

import copy
from unittest import mock

import pytest
import torch
import transformers as hf

from overbrim.ops.attention import masks, sequences, varlen
from tests.blocks.test_compiling import checkpointing_llama, lora_llama
from tests.blocks.test_long_batches import small_tiles
from tests.ops.attention.test_varlen import _pair, _results, use_dense_kernel
from tests.support import models
from tests.support.metered import on_cpu, small_gpu
from tests.support.small_sizes import counting_graphs, fusing_small_losses
from tests.support.training import STREAMED, Loop, adamw, check, on_ranks, prepare
from tests.support.training_cases import Case, device

PADDINGS = {
    "right": ["1111111111", "1110000000"],
    "left": ["0000000001", "0001111111"],
    "holes": ["0110010110", "1000000011"],
    "an empty row": ["0000000000", "0011111100"],
}


def _call(name):
    return {"attention_mask": torch.tensor([list(map(int, row)) for row in PADDINGS[name]])}


def any_length():
    return mock.patch.object(masks, "LONG_ROW", 0)


def no_dense_mask():
    return mock.patch.dict(varlen._stock, mask=mock.Mock(side_effect=AssertionError))


@pytest.mark.any_device
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("padding", PADDINGS)
def test_every_position_has_stocks_value(padding, window):
    plain, ours = _pair(window)
    expected = _results(plain, _call(padding))
    with any_length(), no_dense_mask():
        torch.testing.assert_close(_results(ours, _call(padding)), expected)


@pytest.mark.any_device
def test_dropout_draws_as_in_stock_attention():
    results = []
    for model in _pair(4):
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.5
        torch.manual_seed(0)
        with any_length():
            results.append(_results(model.train(), _call("holes")))
    torch.testing.assert_close(*results)


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 1 / 256])
def test_padding_is_hidden_however_well_it_matches_the_query(dtype, scale):
    query = torch.full((1, 2, 1, 8), 100.0, dtype=dtype, device=device(), requires_grad=True)
    signs = torch.tensor([1, -1], device=device()).view(1, 2, 1, 1)
    unpadded = torch.tensor([[False, True]], device=device())
    starts = torch.tensor([0, 2], device=device())
    row = sequences.Sequences.of(starts, 2, None, unpadded, (1, 2))
    output = sequences.attend(row, query, query * signs, query * signs, scale)
    output.sum().backward()
    assert output[0, :, 0, 0].tolist() == [0, -100]
    assert query.grad.isfinite().all() and not query.grad[0, 0].any()


@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize(("window", "kernel"), [(None, False), (4, False), (4, True)])
def test_one_graph_serves_any_padding(monkeypatch, window, kernel):
    if kernel:
        use_dense_kernel(monkeypatch)
    plain, ours = _pair(window)
    prepare(ours, adamw(ours), compile=True, activations="recompute")
    with any_length(), counting_graphs() as graphs:
        for padding in PADDINGS:
            torch.testing.assert_close(*(_results(m, _call(padding)) for m in (ours, plain)))
    assert len(graphs) == 1


def _loss(model, generator, step, rank):
    ids = models.tokens(generator, 10)
    mask = _call(["holes", "left", "right"][step + rank])["attention_mask"].bool().to(device())
    loss = model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss
    mask.fill_(True)  # As a loader that fills one buffer does.
    return loss


def _train(build, mode):
    spy = mock.patch.object(sequences, "_attend_past_padding", wraps=sequences._attend_past_padding)
    with small_tiles(), fusing_small_losses(), any_length(), spy as calls:
        check(Case("", "", build, _loss), STREAMED | {"activations": mode}, Loop(steps=2))
    return calls.called


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("build", "mode", "count"), [(lora_llama, "offload", 2), (checkpointing_llama, "auto", 1)]
)
def test_a_long_batch_needs_no_setting(ranks, build, mode, count):
    assert all(on_ranks(ranks, count, _train, build, mode))


class _ReadsItsMask(hf.models.llama.modeling_llama.LlamaAttention):
    def forward(self, hidden_states, position_embeddings, attention_mask, *args, **kwargs):
        mask = attention_mask | torch.eye(attention_mask.size(-1), dtype=torch.bool).to(device())
        return super().forward(hidden_states, position_embeddings, mask, *args, **kwargs)


def test_a_layer_that_the_program_wrote_keeps_its_mask():
    plain = models.llama().to(device())
    plain.model.layers[-1].self_attn.__class__ = _ReadsItsMask
    ours = copy.deepcopy(plain)
    prepare(ours, adamw(ours))
    with small_tiles(), any_length():
        torch.testing.assert_close(*(_results(m, _call("left")) for m in (ours, plain)))


@on_cpu
def test_memory_is_linear_in_the_length():
    rises = []
    for length in 8192, 16384:
        model = models.llama(num_hidden_layers=1, max_position_embeddings=length)
        prepare(model, adamw(model))
        ids = torch.randint(3, models.VOCAB, (1, length))
        with small_gpu(1 << 40) as allocator, allocator:
            model(ids, (torch.arange(length) > 9)[None], labels=ids).loss.backward()
        rises.append(allocator.highest)
    assert rises[1] < 2.1 * rises[0]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("window", [None, 4])
def test_the_kernels_are_as_near_to_fp32_as_stock_attention(window, compiled):
    plain, ours = _pair(window)
    stock = copy.deepcopy(plain).bfloat16()
    prepare(ours, adamw(ours), precision="bf16", compile=compiled)
    with any_length():
        exact, *rounded = (_results(m, _call("holes"))[1] for m in (plain, ours, stock))
    assert (rounded[0] - exact).norm() < 1.5 * (rounded[1] - exact).norm()
