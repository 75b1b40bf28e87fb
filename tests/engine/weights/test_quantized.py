"""Adapters on quantized weights, against plain PyTorch on the dequantized ones."""

import io
import re
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import overbrim
from overbrim import lazy
from overbrim.engine.edits.edit_tracker import EditTracker
from tests.blocks.test_long_batches import small_tiles
from tests.support.metered import on_cpu, small_gpu
from tests.support.models import tokens
from tests.support.quantized import KINDS, MATRICES, cases, rounded, wide_llama, with_lora
from tests.support.small_sizes import counting_graphs
from tests.support.training import (
    ALL_ON_DISK,
    PLANS,
    STREAMED,
    Loop,
    adamw,
    assert_same,
    on_ranks,
    prepare,
    train,
)

SHORT = Loop(steps=2)
UP = "base_model.model.model.layers.0.mlp.up_proj.weight"


def check(name, kind, options):
    ours, plain = cases(name, kind)
    run = train(ours, SHORT, {"quantize": kind, **options})
    assert_same(run, train(plain, SHORT))
    return run.stats


def prepared(name="wide", kind="nf4", **options):
    torch.manual_seed(0)
    model = cases(name, kind)[0].build()
    return prepare(model, adamw(model), quantize=kind, **options)


def loss_of(model):
    ids = tokens(torch.Generator().manual_seed(0))
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.any_device
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("plan", PLANS)
def test_every_plan(ranks, count, plan):
    on_ranks(ranks, count, check, "odd", "nf4", PLANS[plan])


@pytest.mark.parametrize("count", [1, 2])
def test_on_disk(ranks, count):
    assert all(s.disk_bytes for s in on_ranks(ranks, count, check, "odd", "nf4", ALL_ON_DISK))


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("gpt2", "int8", STREAMED),
        ("mixtral", "fp8", {}),
        ("mixtral", "nf4", STREAMED | {"activations": "offload"}),
        ("llama_recomputed", "nf4", {"chunk_size": 64}),
        ("odd", "int8", {"activations": "recompute", "chunk_size": "1MiB"}),
    ],
)
def test_formats_models_and_recomputation(name, kind, options):
    check(name, kind, options)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {}),
        (2, STREAMED | {"activations": "recompute"}),
        (1, STREAMED | {"activations": "offload", "compile": True}),
    ],
)
def test_adapters_on_the_experts(ranks, count, options):
    on_ranks(ranks, count, check, "experts", "nf4", options)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_eight_bits_on_two_ranks(ranks, kind):
    ranks(2).run(check, "odd", kind, STREAMED | {"chunk_size": "1MiB"})


def test_blocks_that_the_user_compiles():
    def build(case):
        model = case.build()
        for layer in model.base_model.model.model.layers:
            layer.mlp.compile(backend="aot_eager")
        return model

    ours, plain = cases("odd", "nf4")
    compiled = type(ours)("", "", lambda: build(ours), ours.loss)
    assert_same(train(compiled, SHORT, STREAMED | {"quantize": "nf4"}), train(plain, SHORT))


@pytest.mark.any_device
@pytest.mark.parametrize("options", [{}, STREAMED | {"activations": "offload"}])
def test_compiled_blocks(options):
    """No weight is fingerprinted either: that would make each eviction wait for the GPU."""
    ours, plain = cases("wide", "nf4")
    with (
        counting_graphs() as graphs,
        mock.patch.object(EditTracker, "expose", autospec=True) as expose,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*cannot be compiled")
        run = train(ours, SHORT, options | {"quantize": "nf4", "compile": True})
    assert_same(run, train(plain, SHORT))
    assert graphs and not any(call.args[1].quantized for call in expose.call_args_list)


def test_tiled_blocks():
    with small_tiles() as parts:
        check("odd", "nf4", {"activations": "recompute"})
    assert parts


@on_cpu
def test_records_move_when_the_plan_changes():
    ours, plain = cases("wide", "nf4")
    with small_gpu(64 << 20):
        run = train(ours, SHORT, {"quantize": "nf4", "device_memory": "600KiB"})
    assert_same(run, train(plain, SHORT))


@pytest.mark.parametrize(("kind", "most_bytes"), [("nf4", 0.6), ("int8", 1.1), ("fp8", 1.1)])
def test_bytes_for_each_weight(kind, most_bytes):
    model = wide_llama()
    numel = sum(p.numel() for name, p in model.named_parameters() if MATRICES.search(name))
    dense_bytes = 4 * (model.num_parameters() - numel)
    prepare(model, quantize=kind, **STREAMED)
    assert 0.5 * numel < overbrim.stats(model).host_bytes - dense_bytes < most_bytes * numel


@pytest.mark.any_device
def test_half_precision_rounds_the_same_values_and_leaves_fp32_modules():
    torch.manual_seed(0)
    model = wide_llama().bfloat16()
    model.model.layers[1].mlp.up_proj.float()
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    prepare(model, quantize="nf4", precision="bf16")
    for name, param in model.named_parameters():
        quantized = MATRICES.search(name) and before[name].dtype == torch.bfloat16
        wanted = rounded(before[name], "nf4") if quantized else before[name]
        torch.testing.assert_close(param.detach().cpu(), wanted, rtol=2**-7, atol=0)


def test_a_trainable_matrix_in_a_block_is_not_quantized():
    model = wide_llama().requires_grad_(False)
    weight = model.model.layers[0].mlp.up_proj.weight.requires_grad_()
    before = weight.detach().clone()
    prepare(model, adamw(model), quantize="nf4")
    assert torch.equal(weight.detach().cpu(), before)


EDITS = {
    "in place": lambda weight: weight.mul_(2),
    "by item": lambda weight: weight.__setitem__(0, 1),
    "through data": lambda weight: weight.data.mul_(2),
    "new data": lambda weight: setattr(weight, "data", torch.zeros_like(weight)),
    "initializer": nn.init.zeros_,
}


@pytest.mark.any_device
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("weights", ["resident", "streamed"])
def test_an_edit_raises_and_changes_nothing(edit, weights):
    model, optimizer = prepared(weights=weights)
    before = loss_of(model).item()
    with pytest.raises(overbrim.Unsupported, match="quantized weight cannot be changed"):
        EDITS[edit](model.get_parameter(UP))
        optimizer.step()  # An edit through ``.data`` shows no sooner.
    assert loss_of(model).item() == before


def test_merging_in_place_and_training_the_base_raise():
    model, _ = prepared()
    with pytest.raises(overbrim.Unsupported, match="cannot be trained"):
        model.get_parameter(UP).requires_grad = True
    with pytest.raises(overbrim.Unsupported, match="cannot be trained"):
        model.base_model.model.model.layers[0].mlp.requires_grad_()
    with pytest.raises(overbrim.Unsupported, match="merge=True"):
        model.merge_and_unload()


def state_dict_round_trip(options):
    model, _ = prepared("odd", **options)
    state, file = model.state_dict(), io.BytesIO()
    assert lazy.is_lazy(state[UP]), "or listing a large model would take seven times its size"
    model.load_state_dict(state)
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded[UP], model.get_parameter(UP).detach().cpu())
    with pytest.raises(overbrim.Unsupported, match="quantized weight cannot be changed"):
        model.load_state_dict({UP: loaded[UP] * 2}, strict=False)


@pytest.mark.any_device
@pytest.mark.parametrize(("count", "options"), [(1, {}), (1, ALL_ON_DISK), (2, STREAMED)])
def test_state_dict(ranks, count, options):
    on_ranks(ranks, count, state_dict_round_trip, options)


def test_peft_saves_its_adapter(tmp_path):
    model, _ = prepared()
    model.save_pretrained(tmp_path)
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 12


def test_nothing_to_quantize_is_an_error():
    model = wide_llama()
    with pytest.raises(overbrim.InvalidInput, match="Freeze them"):
        prepare(model, adamw(model), quantize="nf4")
    with pytest.raises(overbrim.InvalidInput, match="nf4, int8, fp8"):
        overbrim.Config(quantize="int4")


def test_does_not_fit_proposes_only_the_formats_that_fit():
    model = with_lora(wide_llama(num_hidden_layers=16))
    budgets = {"device_memory": "256KiB", "host_memory": "600KiB"}
    with pytest.raises(overbrim.DoesNotFit) as raised:
        prepare(model, adamw(model), **budgets)
    assert re.findall("quantize='(.*?)'", str(raised.value)) == ["nf4"]
    prepare(model, adamw(model), quantize="nf4", **budgets)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_layers_of_bitsandbytes_are_refused_unharmed(storage):
    from bitsandbytes.nn import Linear4bit

    packed = Linear4bit(64, 64, quant_type="nf4", quant_storage=storage).to("cpu")
    model = nn.Sequential(packed, nn.Linear(64, 4))
    with pytest.raises(overbrim.Unsupported, match=r"bitsandbytes.*Config\(quantize='nf4'\)"):
        prepare(model, adamw(model[1]))
    assert packed.weight.dtype == storage
