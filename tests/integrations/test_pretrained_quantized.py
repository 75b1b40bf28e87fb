"""Checkpoints that are already quantized, against the values that their own formats define."""

import pytest
import torch
import transformers as hf
from bitsandbytes import functional as bnb
from safetensors.torch import load_file, save_file

import overbrim
from overbrim.integrations import stock_loaders
from overbrim.integrations.transformers import Trainer
from tests.support.models import VOCAB, tokens
from tests.support.published import declare
from tests.support.quantized import MATRICES, wide_llama, with_lora
from tests.support.training import STREAMED, adamw, prepare

BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "nested": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "int8": {"load_in_8bit": True},
}


def load_with_bitsandbytes(folder, name):
    wide_llama().save_pretrained(folder)
    config = hf.BitsAndBytesConfig(**BITSANDBYTES[name])
    return hf.LlamaForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def save_with_bitsandbytes(folder, name):
    """Return the values that bitsandbytes itself reads from the codes."""
    model, values = load_with_bitsandbytes(folder / "dense", name), {}
    model.save_pretrained(folder)
    for key, param in model.named_parameters():
        if getattr(param, "SCB", None) is not None:
            values[key] = bnb.int8_vectorwise_dequant(param.data, param.SCB)
        elif hasattr(param, "quant_state"):
            values[key] = bnb.dequantize_4bit(param.data, param.quant_state)
    return values


def save_in_fp8(folder, model, tile=(16, 64)):
    """Write the layout of DeepSeek's and Qwen's files, and the values' dense twin beside it."""
    for each in (folder, folder / "dense"):
        model.save_pretrained(each)
    stored, dense = (load_file(folder / "model.safetensors") for _ in range(2))
    for key in [key for key in stored if MATRICES.search(key) and ".gate." not in key]:
        rows, columns = stored[key].shape
        scales = (1 + torch.rand(-(-rows // tile[0]), -(-columns // tile[1]))) / 2000
        each = torch.kron(scales, torch.ones(tile))[:rows, :columns]
        stored[key] = (stored[key] / each).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"], dense[key] = scales, stored[key].float() * each
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(dense, folder / "dense" / "model.safetensors", {"format": "pt"})
    declare(folder, {"quant_method": "fp8", "weight_block_size": tile})
    return type(model).from_pretrained(folder / "dense").state_dict()


def assert_holds(model, values, most_bytes):
    """The matrices have these values, and take no more than so many bytes a weight."""
    numel = sum(value.numel() for key, value in values.items() if MATRICES.search(key))
    dense_bytes = 4 * (model.num_parameters() - numel)
    prepare(model, **STREAMED)
    assert overbrim.stats(model).host_bytes - dense_bytes < most_bytes * numel
    for key, value in values.items():
        torch.testing.assert_close(
            model.get_parameter(key).detach().cpu(), value, rtol=1e-5, atol=0
        )


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_bitsandbytes_files_are_not_rounded_again(tmp_path, name):
    values = save_with_bitsandbytes(tmp_path, name)
    assert len(values) == 14
    assert_holds(overbrim.from_pretrained(tmp_path), values, 1.1 if name == "int8" else 0.6)


@pytest.mark.any_device
def test_fp8_experts_are_joined_without_rounding(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads, vocab_size=VOCAB))
    values = save_in_fp8(tmp_path, model)
    assert_holds(overbrim.from_pretrained(tmp_path), values, 1.1)


def test_scales_that_change_inside_a_run_keep_their_values_densely(tmp_path):
    values = save_in_fp8(tmp_path, wide_llama(), tile=(48, 48))
    with pytest.warns(UserWarning, match=r"14 quantized matrices.*stored dense"):
        assert_holds(overbrim.from_pretrained(tmp_path), values, 4.1)


def test_training_it_or_rounding_it_again_is_refused(tmp_path):
    save_in_fp8(tmp_path, wide_llama())
    model = overbrim.from_pretrained(tmp_path)
    with pytest.raises(overbrim.Unsupported, match=r"fp8 in its checkpoint.*cannot be trained"):
        prepare(model, adamw(model))
    with pytest.raises(overbrim.InvalidInput, match="a second time"):
        prepare(model, quantize="nf4")


def test_the_trainer_tunes_it_and_the_merged_model_is_dense(tmp_path):
    save_in_fp8(tmp_path, wide_llama())
    ids = tokens(torch.Generator().manual_seed(0))
    model = with_lora(overbrim.from_pretrained(tmp_path))
    arguments = hf.TrainingArguments(
        tmp_path / "run", max_steps=2, save_steps=1, learning_rate=0.01, disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in ids.cpu()]
    config = overbrim.Config(precision="fp32")
    trainer = Trainer(model, arguments, train_dataset=data, overbrim_config=config)
    before = model(input_ids=ids, labels=ids).loss.item()
    trainer.train()
    overbrim.export(tmp_path / "merged", model, merge=True)
    merged = hf.LlamaForCausalLM.from_pretrained(tmp_path / "merged").to(ids.device)
    loss = merged(input_ids=ids, labels=ids).loss
    assert loss < before
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(loss, model(input_ids=ids, labels=ids).loss)


@pytest.mark.parametrize("inside", [(), ("text_config",), ("vision_config", "inner")])
@pytest.mark.parametrize("method", ["hqq", "quark"])
def test_other_methods_are_refused_by_name(tmp_path, method, inside):
    wide_llama().save_pretrained(tmp_path)
    declare(tmp_path, {"quant_method": method}, inside)
    with pytest.raises(overbrim.Unsupported, match=f"quantized with {method}"):
        overbrim.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda weights, key: weights.pop(key), "no scales"),
        (lambda weights, key: weights.update({key: torch.ones(3)}), "do not fit"),
        (lambda weights, key: weights.pop(key.removesuffix("_scale_inv")), "incomplete"),
    ],
)
def test_damaged_scales_are_refused(tmp_path, damage, error):
    save_in_fp8(tmp_path, wide_llama())
    weights = load_file(tmp_path / "model.safetensors")
    damage(weights, "model.layers.0.mlp.up_proj.weight_scale_inv")
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(overbrim.OverbrimError, match=error):
        overbrim.from_pretrained(tmp_path)


def test_codes_that_the_config_does_not_declare_are_refused(tmp_path):
    save_in_fp8(tmp_path, wide_llama())
    declare(tmp_path, None)
    with pytest.raises(overbrim.Unsupported, match="its config declares no quantization"):
        overbrim.from_pretrained(tmp_path)


def test_a_model_that_bitsandbytes_loaded_is_refused_with_the_change(tmp_path):
    model = with_lora(load_with_bitsandbytes(tmp_path, "nf4"))
    change = r"overbrim\.from_pretrained.*Config\(quantize='nf4'\)"
    with pytest.raises(overbrim.Unsupported, match=change):
        prepare(model, adamw(model))
    with pytest.raises(overbrim.Unsupported, match=change):
        Trainer(model, hf.TrainingArguments(tmp_path))


def test_the_stock_loader_under_run_keeps_the_codes_or_follows_the_flag(tmp_path, monkeypatch):
    save_in_fp8(tmp_path / "fp8", wide_llama())
    wide_llama().save_pretrained(tmp_path / "dense")
    monkeypatch.setenv("OVERBRIM_RUN", '{"quantize": "nf4"}')
    with stock_loaders.replacing(stock_loaders.for_transformers()):
        model = hf.LlamaForCausalLM.from_pretrained(tmp_path / "fp8")
        asked = hf.BitsAndBytesConfig(load_in_4bit=True)
        dense = hf.LlamaForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=asked)
    assert all(map(overbrim.lazy.is_lazy, dense.parameters()))
    monkeypatch.delenv("OVERBRIM_RUN")
    ours, _ = prepare(model)
    expected, _ = prepare(overbrim.from_pretrained(tmp_path / "fp8"))
    assert overbrim.stats(ours) == overbrim.stats(expected)
    ids = tokens(torch.Generator().manual_seed(0))
    assert torch.equal(ours(ids).logits, expected(ids).logits)
