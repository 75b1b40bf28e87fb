"""A ``BitsAndBytesConfig`` for a dense checkpoint, against stock bitsandbytes."""

import copy
import sys
from functools import partial

import diffusers
import peft
import pytest
import torch
import transformers as hf
from bitsandbytes import functional as bnb

import overbrim
from overbrim import lazy
from overbrim.engine import engine_of, find_prequantized
from overbrim.integrations import (
    frameworks,
    pretrained_bitsandbytes,
    pretrained_files,
    stock_loaders,
)
from overbrim.integrations.transformers import Trainer
from tests.integrations.test_diffusers import saved as save_unet
from tests.integrations.test_pretrained_quantized import BITSANDBYTES, save_with_bitsandbytes
from tests.lazy import architectures
from tests.support.models import VOCAB, language_loss
from tests.support.quantized import odd_llama, wide_llama, with_lora
from tests.support.training import STREAMED, Loop, adamw, assert_same, on_ranks, prepare, train
from tests.support.training_cases import Case

NF4 = BITSANDBYTES["nf4"]


@pytest.fixture(autouse=True)
def same_weights():
    """A weight exactly halfway between two levels may go either way in a last, partial block."""
    torch.manual_seed(0)


def under_run(folder, model_class=hf.AutoModelForCausalLM, **options):
    with stock_loaders.replacing(stock_loaders.for_transformers() + stock_loaders.for_diffusers()):
        return model_class.from_pretrained(folder, **options)


def stock(folder, model_class=hf.AutoModelForCausalLM, **options):
    return model_class.from_pretrained(folder, device_map="cpu", **options)


both_loaders = pytest.mark.parametrize("load", [under_run, overbrim.from_pretrained])


def rounded_by_stock(model):
    """Return the values of the weights that bitsandbytes converted, in the layers' own layouts."""
    values = {}
    for name, param in model.named_parameters():
        if getattr(param, "SCB", None) is not None:
            values[name] = bnb.int8_vectorwise_dequant(param.data, param.SCB).to(model.dtype)
        elif hasattr(param, "quant_state"):
            # As one row: on a CPU, bitsandbytes 0.50 misreads its blocks where they span rows.
            state, shape = copy.copy(param.quant_state), param.quant_state.shape
            state.shape = torch.Size([1, shape.numel()])
            values[name] = bnb.dequantize_4bit(param.data, state).view(shape)
        owner = model.get_submodule(name.rpartition(".")[0])
        if name in values and owner.source_cls is hf.Conv1D:
            values[name] = values[name].T
    return values


def assert_rounded_as(model, twin):
    expected = rounded_by_stock(twin)
    found = {name: param for name, param in model.named_parameters() if find_prequantized(param)}
    assert expected and found.keys() == expected.keys()
    assert all(map(lazy.is_lazy, model.parameters()))
    assert not any(param.requires_grad for param in found.values())
    torch.testing.assert_close(
        {name: lazy.compute(param).cpu() for name, param in found.items()},
        expected,
        rtol=1e-6,
        atol=0,
    )


def stored_quantized(model):
    slot_of = engine_of(model, "").slot_of
    return {name for name, param in model.named_parameters() if slot_of(param).chunk.quantized}


@both_loaders
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["nf4", "fp4", "int8"])
def test_the_values_are_those_of_bitsandbytes(tmp_path, name, dtype, load):
    odd_llama().save_pretrained(tmp_path)
    options = {"quantization_config": hf.BitsAndBytesConfig(**BITSANDBYTES[name]), "dtype": dtype}
    assert_rounded_as(load(tmp_path, **options), stock(tmp_path, **options))


def test_double_quantization_gives_the_scales_of_bitsandbytes(tmp_path):
    """The last bit of its mean depends on the order of the sum, and may tip a rare scale."""
    wide_llama(intermediate_size=4100).save_pretrained(tmp_path)
    asked = hf.BitsAndBytesConfig(**BITSANDBYTES["nested"])
    model = under_run(tmp_path, quantization_config=asked)
    expected = rounded_by_stock(stock(tmp_path, quantization_config=asked))
    ours = torch.cat([lazy.compute(model.get_parameter(name)).view(-1, 64) for name in expected])
    theirs = torch.cat([values.view(-1, 64) for values in expected.values()])
    differs = ~torch.isclose(ours, theirs, rtol=1e-6, atol=0).all(1)
    assert differs.float().mean() < 3e-4


@both_loaders
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlamaForCausalLM", {"llm_int8_skip_modules": ["o_proj", "model.layers.1"]}),
        ("MixtralForCausalLM", {}),
        ("BertForMaskedLM", {}),
        ("T5ForConditionalGeneration", {}),
        ("GPT2LMHeadModel", {}),
    ],
)
def test_the_same_layers_are_converted(tmp_path, name, options, load):
    (original := architectures.build(name)).save_pretrained(tmp_path)
    asked = hf.BitsAndBytesConfig(**NF4, **options)
    given = {"model_class": type(original), "quantization_config": asked}
    assert_rounded_as(load(tmp_path, **given), stock(tmp_path, **given))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@both_loaders
def test_a_model_of_diffusers(tmp_path, load):
    asked = diffusers.BitsAndBytesConfig(**NF4, llm_int8_skip_modules=["to_k", "time_embedding"])
    given = {"model_class": diffusers.UNet2DModel, "quantization_config": asked}
    model = load(save_unet(tmp_path), **given)
    with pytest.MonkeyPatch.context() as patch:  # diffusers asks for a GPU, which it does not need.
        quantizer = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
        patch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
        twin = stock(tmp_path, **given)
    assert_rounded_as(model, twin)
    assert model.dtype == twin.dtype == torch.float16


def test_a_pipelines_config_reaches_its_components(tmp_path):
    unet = diffusers.UNet2DModel.from_pretrained(save_unet(tmp_path / "alone"))
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    asked = diffusers.PipelineQuantizationConfig("bitsandbytes_4bit", NF4, ["unet"])
    pipeline = under_run(tmp_path, diffusers.DDPMPipeline, quantization_config=asked)
    assert find_prequantized(pipeline.unet.time_embedding.linear_1.weight).codec.kind == "nf4"


@both_loaders
def test_every_way_to_ask_needs_no_bitsandbytes_and_reaches_one_model(tmp_path, load, monkeypatch):
    wide_llama().save_pretrained(tmp_path)
    asked = hf.BitsAndBytesConfig(**NF4)
    twin, config = (
        stock(tmp_path, quantization_config=asked),
        hf.AutoConfig.from_pretrained(tmp_path),
    )
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for each in (asked, asked.to_dict(), NF4):
        assert_rounded_as(load(tmp_path, quantization_config=each), twin)
        config.quantization_config = each
        assert_rounded_as(load(tmp_path, config=config), twin)
    assert not any(map(find_prequantized, load(tmp_path).parameters()))


@both_loaders
def test_a_checkpoints_own_codes_win_and_so_does_the_flag(tmp_path, load, monkeypatch, capsys):
    values, asked = save_with_bitsandbytes(tmp_path, "fp4"), hf.BitsAndBytesConfig(**NF4)
    state = overbrim.materialize(load(tmp_path, quantization_config=asked)).state_dict()
    torch.testing.assert_close({name: state[name] for name in values}, values)
    monkeypatch.setenv("OVERBRIM_RUN", '{"quantize": "int8"}')
    model = load(tmp_path / "dense", quantization_config=asked)
    assert not any(map(find_prequantized, model.parameters()))
    assert "--quantize takes the place" in capsys.readouterr().err


@pytest.mark.parametrize(
    "bad",
    [
        {"bnb_4bit_quant_type": "nf3"},
        {"bnb_4bit_compute_dtype": "int8"},
        {"llm_int8_skip_modules": "lm_head"},
        {"load_in_8bit": True},
    ],
)
def test_a_bad_setting_is_named(tmp_path, bad):
    wide_llama().save_pretrained(tmp_path)
    with pytest.raises(overbrim.InvalidInput, match=next(iter(bad))):
        overbrim.from_pretrained(tmp_path, quantization_config=NF4 | bad)


def adapted(folder, name, whole):
    model = overbrim.from_pretrained(folder, quantization_config=BITSANDBYTES[name])
    return with_lora(overbrim.materialize(model) if whole else model, lora_alpha=2)


@pytest.mark.any_device
@pytest.mark.parametrize("name", BITSANDBYTES)
def test_prepare_stores_those_values_from_small_parts(tmp_path, name, monkeypatch):
    wide_llama().save_pretrained(tmp_path)
    expected = adapted(tmp_path, name, whole=True).state_dict()
    monkeypatch.setattr(pretrained_files, "blocks", partial(pretrained_files.blocks, numel=1000))
    monkeypatch.setattr(pretrained_bitsandbytes, "BLOCK_NUMEL", 700)
    model = adapted(tmp_path, name, whole=False)
    rounded = {key for key, param in model.named_parameters() if find_prequantized(param)}
    prepare(model, adamw(model), **STREAMED)
    assert stored_quantized(model) == rounded and len(rounded) == 14
    for key in rounded:
        assert torch.equal(model.get_parameter(key).detach().cpu(), expected[key]), key


def train_on_rank(folder):
    ours, plain = (
        Case("", "", partial(adapted, folder, "nested", whole), language_loss)
        for whole in (False, True)
    )
    assert_same(train(ours, Loop(steps=2), STREAMED), train(plain, Loop(steps=2)))


def test_two_ranks_train_as_plain_pytorch_on_the_rounded_weights(tmp_path, ranks):
    wide_llama().save_pretrained(tmp_path)
    on_ranks(ranks, 2, train_on_rank, tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="The stock run is on the CPU.")
def test_qlora_under_the_trainer_follows_stock_and_its_adapter_loads_there(tmp_path):
    wide_llama().save_pretrained(tmp_path)
    ids = torch.randint(VOCAB, (8, 8), generator=torch.Generator().manual_seed(0))
    rows, asked = [{"input_ids": row, "labels": row} for row in ids], hf.BitsAndBytesConfig(**NF4)

    def tune(load, trainer_class):
        model = peft.prepare_model_for_kbit_training(load(tmp_path, quantization_config=asked))
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        settings = {"max_steps": 3, "learning_rate": 1e-2, "save_strategy": "no", "report_to": []}
        trainer = trainer_class(model, hf.TrainingArguments(tmp_path, **settings), None, rows)
        return trainer, trainer.train().training_loss

    (ours, loss), (theirs, expected) = tune(under_run, Trainer), tune(stock, hf.Trainer)
    assert loss == pytest.approx(expected, rel=1e-5) and len(stored_quantized(ours.model)) == 14
    ours.save_model(tmp_path / "adapter")
    base = stock(tmp_path, quantization_config=asked)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").train()
    torch.testing.assert_close(loaded(ids).logits, theirs.model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.any_device
@pytest.mark.parametrize("narrow_again", [False, True])
def test_pefts_cast_to_fp32_changes_neither_the_storage_nor_the_speed(tmp_path, narrow_again):
    """axolotl casts the embeddings back, and here they outweigh the layers."""
    wide_llama(vocab_size=2048).bfloat16().save_pretrained(tmp_path)
    asked = NF4 | {"bnb_4bit_compute_dtype": "bfloat16"}
    model = peft.prepare_model_for_kbit_training(under_run(tmp_path, quantization_config=asked))
    for module in (model.model.embed_tokens, model.lm_head) if narrow_again else ():
        module.bfloat16()
    model = with_lora(model)
    frameworks.prepare_once(model, [adamw(model)], None, None)  # As a Trainer without bf16=True.
    assert len(stored_quantized(model)) == 14
    assert set(engine_of(model, "").compute_dtypes()) == {torch.bfloat16}


def test_a_layer_that_is_stored_dense_is_named(tmp_path):
    wide_llama().save_pretrained(tmp_path)
    model, name = under_run(tmp_path, quantization_config=NF4), "model.layers.1.mlp.up_proj.weight"
    expected = lazy.compute(model.get_parameter(name))
    with pytest.warns(UserWarning, match=f"{name}, are stored dense"):
        prepare(model, ignore=[name])
    assert torch.equal(model.get_parameter(name).cpu(), expected)
