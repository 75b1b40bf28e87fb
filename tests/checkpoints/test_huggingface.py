"""``export`` and ``save_pretrained``, against what the stock libraries write and load."""

import copy

import pytest
import torch

import overbrim
from tests.checkpoints.runs import assert_identical, listing, tiny_blocks
from tests.checkpoints.test_export import read, shards_of
from tests.support.training import STREAMED, adamw, on_ranks, prepare
from tests.support.training_cases import device

transformers = pytest.importorskip("transformers")

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 40,
}
DECODER = SMALL | {"num_key_value_heads": 2}
MODELS = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 3},
    "Qwen2MoeForCausalLM": DECODER
    | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 40},
    "GPTNeoXForCausalLM": SMALL,
    "BertForMaskedLM": SMALL,
    "T5ForConditionalGeneration": {
        **{"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "vocab_size": 40},
        "decoder_start_token_id": 0,
    },
    "LlavaForConditionalGeneration": {
        "text_config": DECODER,
        "vision_config": SMALL | {"image_size": 8, "patch_size": 4},
    },
}


def build(name="LlamaForCausalLM"):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**copy.deepcopy(MODELS[name]))).eval()


def output(model):
    tokens = torch.arange(12, device=model.device).view(2, 6)
    return model(input_ids=tokens, labels=tokens)


def trained(model, **options):
    _, optimizer = prepare(model, adamw(model), **options)
    output(model).loss.backward()
    optimizer.step()
    return model


def export_trained(path, name):
    model = trained(build(name), **STREAMED, chunk_size=3000)
    if model.can_generate():
        model.generation_config.max_new_tokens = 7
    with tiny_blocks(), shards_of(6000):
        overbrim.export(path, model)
    return model.state_dict(), output(model).logits.detach().cpu()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 1) for name in MODELS),
        pytest.param("MixtralForCausalLM", 2, marks=pytest.mark.any_device),
    ],
)
def test_an_export_is_what_transformers_would_write(ranks, tmp_path, name, count):
    state, logits = on_ranks(ranks, count, export_trained, tmp_path / "ours", name)[0]
    plain = build(name)
    plain.load_state_dict(state)
    plain.save_pretrained(tmp_path / "stock")
    assert_identical(read(tmp_path / "ours"), read(tmp_path / "stock"))

    loaded, report = type(plain).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [name]
    assert loaded.num_parameters() == plain.num_parameters()
    assert not loaded.can_generate() or loaded.generation_config.max_new_tokens == 7
    torch.testing.assert_close(output(loaded.to(device())).logits.cpu(), logits)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "LlavaForConditionalGeneration"])
def test_a_streamed_model_comes_back_as_it_was(tmp_path, name):
    build(name).bfloat16().save_pretrained(tmp_path / "in")
    model = overbrim.from_pretrained(tmp_path / "in")
    prepare(model, adamw(model))
    overbrim.export(tmp_path / "out", model)
    assert_identical(read(tmp_path / "out"), read(tmp_path / "in"))
    assert type(model).from_pretrained(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_the_config_names_the_exported_dtype(tmp_path, dtype):
    model = trained(build(), precision="bf16")
    before = model.config.to_dict()
    overbrim.export(tmp_path, model, dtype)
    assert type(model).from_pretrained(tmp_path).dtype == (dtype or torch.float32)
    assert {tensor.dtype for tensor in read(tmp_path).values()} == {dtype or torch.float32}
    assert model.config.to_dict() == before


def save_pretrained(path, name, precision):
    model = trained(build(name), **STREAMED, precision=precision)
    model.save_pretrained(path)
    return model.state_dict()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_save_pretrained_writes_the_masters(ranks, tmp_path, name, count, precision):
    state = on_ranks(ranks, count, save_pretrained, tmp_path, name, precision)[0]
    loaded = getattr(transformers, name).from_pretrained(tmp_path, dtype=torch.float32)
    assert_identical(loaded.state_dict(), state)


def adapted(kind):
    peft = pytest.importorskip("peft")
    task = {"task_type": "CAUSAL_LM"}
    lora = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"], **task)
    if kind == "inside":
        model = build()
        model.add_adapter(lora)
        return model
    prefix = peft.PrefixTuningConfig(num_virtual_tokens=2, prefix_projection=True, **task)
    return peft.get_peft_model(build(), lora if kind == "lora" else prefix).eval()


def export_adapter(path, kind):
    model = trained(adapted(kind), **STREAMED)
    overbrim.export(path, model)
    return output(model).logits.detach().cpu()


@pytest.mark.parametrize(
    ("kind", "count"), [("lora", 1), ("lora", 2), ("inside", 2), ("prefix", 2)]
)
def test_a_peft_model_gives_its_adapter(ranks, tmp_path, kind, count):
    peft = pytest.importorskip("peft")
    (tmp_path / "README.md").write_text("mine")
    logits = on_ranks(ranks, count, export_adapter, tmp_path, kind)[0]
    assert "adapter_model.safetensors" in listing(tmp_path)
    assert "model.safetensors" not in listing(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
    loaded = peft.PeftModel.from_pretrained(build(), tmp_path).to(device())
    torch.testing.assert_close(output(loaded).logits.cpu(), logits)
    with pytest.raises(overbrim.InvalidInput, match="holds a PEFT adapter"):
        overbrim.export(tmp_path, prepare(build())[0])
