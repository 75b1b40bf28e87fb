"""peft's merges into a quantized base, against stock peft on the dequantized weights."""

import copy
import gc
import io
import warnings

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import overbrim
from tests.support import mixtures
from tests.support.quantized import BASES, MATRICES, round_matrices, wide_llama, with_lora
from tests.support.small_sizes import counting_graphs
from tests.support.training import STREAMED, adamw, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
IDS = torch.arange(3, 11)[None]
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"
WEIGHT = f"{LAYER}.base_layer.weight"
CLOSE = {"rtol": 1e-5, "atol": 1e-5, "check_device": False}
EXACT = {"rtol": 0, "atol": 0}


def llama(**options):
    base = wide_llama(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    targets = {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "lora_alpha": 2}
    return with_lora(base, **targets | options)


def two_adapters():
    model = llama()
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model.add_adapter("second", config)
    return model


def experts():
    return mixtures.adapted(lambda: mixtures.qwen(num_hidden_layers=1, num_experts=4))


def prepared(build=llama, **options):
    torch.manual_seed(0)
    model = build().eval()
    return prepare(model, adamw(model), quantize="nf4", **options)


def twins(build=llama, **options):
    """Return a prepared model, and a stock one on the rounded weights."""
    torch.manual_seed(0)
    plain = round_matrices(build(), "nf4").to(device()).eval()
    return prepared(build, **options)[0], plain


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS.to(device())).logits


def loss(model):
    return model(input_ids=IDS.to(device()), labels=IDS.to(device())).loss


def weights(model):
    return {name: param.data.clone() for name, param in model.named_parameters()}


def base(model):
    return {name: values for name, values in weights(model).items() if MATRICES.search(name)}


def merge_in_turn(model):
    model.merge_adapter(["second"])
    model.merge_adapter(["default"], safe_merge=True)


def merge_inner_stack(model):
    model.base_model.model.model.layers[0].mlp.experts.base_layer.merge()


def merge(model):
    model.merge_adapter()


MERGES = {
    "with dropout": (lambda: llama(lora_dropout=0.5, target_modules=["q_proj"]), merge),
    "one layer": (llama, lambda model: model.get_submodule(LAYER).merge()),
    "inactive": (two_adapters, lambda model: model.merge_adapter(["second"])),
    "in turn": (two_adapters, merge_in_turn),
    "dora": (lambda: llama(use_dora=True, target_modules=["q_proj"]), merge),
    "conv1d": (lambda: with_lora(BASES["gpt2"](), lora_alpha=2), merge),
    "stacks": (experts, lambda model: model.merge_adapter(safe_merge=True)),
    "inner stack": (experts, merge_inner_stack),
}


@pytest.mark.filterwarnings("ignore:Already")
@pytest.mark.parametrize("name", MERGES)
def test_a_merge_gives_stock_results_and_an_unmerge_the_same_bits(name):
    build, change = MERGES[name]
    model, plain = twins(build, **mixtures.IN_PIECES)
    before, unmerged = base(model), logits(plain)
    for each in (model, plain):
        change(each)
        each.train(name == "with dropout")
    assert_close(logits(model), logits(plain), **CLOSE)
    assert_close(weights(model), weights(plain), **CLOSE)
    assert_close({k: v.clone() for k, v in model.state_dict().items()}, plain.state_dict(), **CLOSE)
    assert model.get_layer_status() == plain.get_layer_status()
    model.eval().unmerge_adapter()
    assert_close(base(model), before, **EXACT)
    assert_close(logits(model), unmerged, **CLOSE)


def test_merged_stacks_are_still_routed():
    model, _ = prepared(experts, **mixtures.IN_PIECES)
    with mixtures.routed_calls() as before:
        logits(model)
    model.merge_adapter()
    with mixtures.routed_calls() as merged:
        logits(model)
    assert merged == before


@pytest.mark.filterwarnings("ignore:Already")
def test_generating_disabling_and_switching_while_merged():
    def generate(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.generate(input_ids=IDS.to(device()), max_new_tokens=3, **options).logits

    def program(model):
        model.merge_adapter(["second"])
        found = [generate(model), weights(model)]
        with model.disable_adapter():
            found += [generate(model)]
        found += [generate(model), weights(model)]
        model.merge_adapter()
        with pytest.warns(UserWarning, match="Unmerging"):
            model.set_adapter("second")
        return [*found, logits(model), weights(model)]

    assert_close(*map(program, twins(two_adapters)), **CLOSE)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(param):
    with torch.inference_mode():
        return param.data.clone()


def under_autocast(param):
    with torch.autocast(param.device.type, torch.bfloat16):
        return param.data


READS = [
    lambda param: param.T[2:].contiguous(),
    lambda param: torch.empty_like(param).copy_(param),
    lambda param: torch.cat([param, param.detach()]),
    torch.tensor,
    copy.deepcopy,
    lambda param: reloaded(param.data),
    in_inference_mode,
    under_autocast,
]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_way_of_reading_gives_the_sum(precision):
    model, _ = prepared(precision=precision)
    param, layer = model.get_parameter(WEIGHT), model.get_submodule(LAYER)
    with torch.no_grad():
        wanted = (param + layer.get_delta_weight("default")).clone()
    model.merge_adapter()
    logits(model)  # It brings the base to the device.
    for read in READS:
        assert_close(read(param), read(wanted), **EXACT)


@pytest.mark.filterwarnings("ignore:All adapters")
def test_a_state_dict_and_a_copy_keep_the_merge():
    model, plain = twins()
    earlier = model.state_dict()
    unmerged = earlier[WEIGHT].tolist()
    model.merge_adapter()
    plain.merge_adapter()
    clone, replica = model.state_dict()[WEIGHT].clone(), copy.deepcopy(model)
    model.unmerge_adapter()
    assert_close(clone, plain.state_dict()[WEIGHT], **CLOSE)
    assert model.state_dict()[WEIGHT].tolist() == unmerged
    assert_close(logits(replica), logits(plain), **CLOSE)
    assert_close(logits(replica.merge_and_unload()), logits(plain), **CLOSE)


def test_no_block_is_compiled_past_a_merge():
    model, plain = twins(experts, compile=True, **mixtures.IN_PIECES)
    model.base_model.model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: None)
    model.merge_adapter()
    with counting_graphs(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be compiled")
        assert_close(logits(model), logits(plain), **CLOSE)


def test_a_block_that_the_user_compiled_follows_a_merge():
    model, plain = twins(two_adapters)
    model.get_submodule(LAYER).compile(backend="eager")
    logits(model)
    for each in (model, plain):
        each.merge_adapter(["second"])
    assert_close(logits(model), logits(plain), **CLOSE)


@pytest.mark.parametrize("disabled", [False, True])
def test_an_export_merges_once(tmp_path, disabled):
    model, plain = twins(two_adapters)
    for each in (model, plain):
        each.merge_adapter(["second"])
        each.base_model.disable_adapter_layers() if disabled else None
    overbrim.export(tmp_path, model, merge=True)
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(device())
    assert_close([logits(merged), logits(model)], [logits(plain)] * 2, **CLOSE)


def test_an_exported_adapter_is_the_same_while_merged(tmp_path):
    model, _ = prepared(lambda: llama(target_modules=["q_proj"]))
    overbrim.export(tmp_path / "before", model)
    model.merge_adapter()
    overbrim.export(tmp_path / "merged", model)
    before, merged = (path.read_bytes() for path in tmp_path.glob("*/*.safetensors"))
    assert before == merged


def test_what_would_lose_a_merge_raises_and_changes_nothing(tmp_path):
    model, optimizer = prepared(**STREAMED)
    overbrim.save(tmp_path / "saved", model, optimizer)
    param, layer = model.get_parameter(WEIGHT), model.get_submodule(LAYER)
    model.merge_adapter()
    before = logits(model), weights(model)
    refused = [
        ("overbrim.save would", lambda: overbrim.save(tmp_path / "new", model, optimizer)),
        ("overbrim.load would", lambda: overbrim.load(tmp_path / "saved", model, optimizer)),
        ("export would", lambda: overbrim.export(tmp_path / "part", model.get_base_model())),
        ("merge=True", model.merge_and_unload),
        ("merge=True", model.unload),
        ("Backward cannot", lambda: loss(model).backward()),
        ("bypassed", lambda: layer.base_layer(torch.ones(16, device=device()))),
        ("cannot be changed", lambda: param.mul_(2)),
        ("cannot be changed", lambda: param.data[0].zero_()),
        ("cannot be changed", lambda: setattr(param, "data", torch.zeros_like(param))),
    ]
    for message, call in refused:
        with pytest.raises(overbrim.Unsupported, match=message):
            call()
    assert_close((logits(model), weights(model)), before, **EXACT)
    model.unmerge_adapter()
    loss(model).backward()
    optimizer.step()
    assert not any("lora" in name for name, _ in model.unload().named_parameters())


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "activations": "recompute"}])
def test_a_step_while_merged_raises_at_the_next_use_and_is_kept(options):
    results = []
    for merges in (False, True):
        model, optimizer = prepared(lambda: llama(target_modules=["q_proj"]), **options)
        pending = loss(model)
        model.merge_adapter() if merges else None
        pending.backward()
        optimizer.step()
        for use in (logits, weights, merge) if merges else ():
            with pytest.raises(overbrim.Unsupported, match="has changed"):
                use(model)
        model.unmerge_adapter() if merges else None
        results.append(weights(model))
    assert_close(*results, **EXACT)


def test_a_merge_that_loses_its_layer_or_its_mark_raises():
    model, _ = prepared()
    model.merge_adapter()
    attention = model.base_model.model.model.layers[0].self_attn
    attention.v_proj.merged_adapters.clear()  # As ReLoRA does, to keep the sum.
    with pytest.raises(overbrim.Unsupported, match="has changed"):
        logits(model)
    attention.q_proj = attention.q_proj.base_layer  # As diffusers does after fuse_lora.
    gc.collect(1)
    with pytest.raises(overbrim.Unsupported, match="removed"):
        logits(model)


def shared():
    model = llama(target_modules=["q_proj"])
    attention = model.base_model.model.model.layers[0].self_attn
    attention.o_proj.weight = attention.q_proj.base_layer.weight
    return model


def ia3():
    config = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
    return peft.get_peft_model(llama().unload(), config)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    "build", [shared, ia3, lambda: llama(target_modules=["q_proj"], lora_bias=True)]
)
def test_other_adapters_are_refused(build):
    model, _ = prepared(build)
    with pytest.raises(overbrim.Unsupported, match="cannot be merged"):
        model.merge_adapter()
    assert not model.get_submodule(LAYER).merged


def test_safe_merge_finds_a_nan():
    model, _ = prepared()
    layer = model.get_submodule(LAYER)
    layer.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaNs"):
        layer.merge(safe_merge=True)
    assert not layer.merged
