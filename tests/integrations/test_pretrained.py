import json
import pickle
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from overbrim.errors import InvalidInput, Unsupported
from overbrim.integrations.pretrained import from_pretrained
from overbrim.lazy import is_lazy, lazy_init, materialize
from tests.lazy import architectures
from tests.lazy.comparing import same_bits, sharing
from tests.support.releases import is_before, loads_adapters

transformers = pytest.importorskip("transformers")


def assert_as_stock(source, cls, model_class=None, **options):
    torch.manual_seed(0)
    stock = cls.from_pretrained(source, **options)
    expected_state = torch.get_rng_state()
    torch.manual_seed(0)
    model = from_pretrained(source, model_class=model_class, **options)
    assert torch.equal(torch.get_rng_state(), expected_state)
    assert type(model) is type(stock)
    assert all(map(is_lazy, model.parameters()))
    materialize(model)

    ours, theirs = (dict([*m.named_parameters(), *m.named_buffers()]) for m in (model, stock))
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert same_bits(ours[name], tensor), name
    assert sharing(model, id) == sharing(stock, id)
    assert not any(module.training for module in model.modules())
    assert model.config.to_dict() == stock.config.to_dict()
    assert model.config._attn_implementation == stock.config._attn_implementation
    assert model.name_or_path == stock.name_or_path
    if stock.can_generate():
        assert model.generation_config.to_dict() == stock.generation_config.to_dict()
    return model, stock


def save(folder, name="LlamaForCausalLM", **options):
    model = architectures.build(name)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)  # Unlike any fresh value.
    model.save_pretrained(folder, **options)
    return model


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
    ],
)
def test_hub_model_gives_the_stock_logits(name):
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model, stock = assert_as_stock(name, cls)
    tokens = torch.arange(100, 108)[None]
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert torch.equal(model(tokens, **inputs).logits, stock(tokens, **inputs).logits)


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_architecture_from_shards(name, tmp_path):
    assert_as_stock(tmp_path, type(save(tmp_path, name, max_shard_size="8KB")))


def test_experts_are_fused_on_the_way_in_and_split_on_the_way_out(tmp_path):
    model, _ = assert_as_stock(tmp_path, type(save(tmp_path, "MixtralForCausalLM")))
    model.save_pretrained(tmp_path / "again")
    first, second = (
        load_file(path / "model.safetensors") for path in (tmp_path, tmp_path / "again")
    )
    assert first.keys() != model.state_dict().keys()
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16", "auto", None])
def test_dtype_including_modules_kept_in_fp32(dtype, tmp_path):
    assert_as_stock(tmp_path, type(save(tmp_path, "T5ForConditionalGeneration")), dtype=dtype)


def test_dtype_of_the_files_if_the_config_has_none(tmp_path):
    architectures.build("LlamaForCausalLM").bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    assert assert_as_stock(tmp_path, transformers.LlamaForCausalLM)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("layout", ["zip", "legacy", "shards", "views"])
def test_pickled_weights(layout, tmp_path):
    model = save(tmp_path, "Qwen2ForCausalLM")
    (tmp_path / "model.safetensors").unlink()
    state = model.state_dict()
    if layout == "views":
        state = {k: torch.stack([v.t() * 0, v.t()])[1].t() for k, v in state.items()}
    if layout == "shards":
        shard_of = {key: f"part-{index % 2}.bin" for index, key in enumerate(state)}
        for shard in set(shard_of.values()):
            torch.save({k: v for k, v in state.items() if shard_of[k] == shard}, tmp_path / shard)
        index = {"metadata": {}, "weight_map": shard_of}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    else:
        path = tmp_path / "pytorch_model.bin"
        torch.save(state, path, _use_new_zipfile_serialization=layout != "legacy")
        try:
            torch.load(path, weights_only=True)
        except pickle.UnpicklingError:  # Recent torch reads the legacy format only by running it.
            with pytest.raises(InvalidInput, match=r"before torch 1\.6.*weights_only=False"):
                from_pretrained(tmp_path)
            torch.save(torch.load(path, weights_only=False), path)
    loaded, _ = assert_as_stock(tmp_path, type(model))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_new_head_is_initialized_as_by_the_stock_loader(tmp_path):
    save(tmp_path, "BertForMaskedLM")
    auto = transformers.AutoModelForSequenceClassification
    model, _ = assert_as_stock(tmp_path, auto, auto, num_labels=5)
    assert model.classifier.weight.shape[0] == 5


def test_options_reach_the_config_the_loader_and_the_constructor(tmp_path):
    save(tmp_path / "inner", "BertForMaskedLM", variant="small")
    cls = transformers.BertModel
    options = {"hidden_dropout_prob": 0.3, "attn_implementation": "eager", "variant": "small"}
    model, _ = assert_as_stock(
        tmp_path, cls, cls, subfolder="inner", add_pooling_layer=False, **options
    )
    assert (model.pooler, model.config.hidden_dropout_prob) == (None, 0.3)


def test_generation_config_from_its_file_or_from_the_config(tmp_path):
    cls = type(save(tmp_path))
    transformers.GenerationConfig(do_sample=True, top_k=7).save_pretrained(tmp_path)
    assert assert_as_stock(tmp_path, cls)[0].generation_config.top_k == 7
    assert_as_stock(tmp_path, cls, use_cache=False, eos_token_id=5)
    (tmp_path / "generation_config.json").unlink()
    assert_as_stock(tmp_path, cls)


def test_mismatched_shapes_need_consent(tmp_path):
    cls = type(save(tmp_path))
    with pytest.raises(InvalidInput, match=r"lm_head.weight has shape \(64, 16\).*\(70, 16\)"):
        from_pretrained(tmp_path, vocab_size=70)
    assert_as_stock(tmp_path, cls, vocab_size=70, ignore_mismatched_sizes=True)


def test_inside_lazy_init_and_generating_while_lazy(tmp_path):
    original, tokens = save(tmp_path).eval(), torch.tensor([[3, 4, 5]])
    with lazy_init():
        model = from_pretrained(tmp_path)
    assert torch.equal(*(m.generate(tokens, max_new_tokens=3) for m in (model, original)))
    assert all(map(is_lazy, model.parameters()))


@pytest.mark.gpu
def test_default_device_is_heeded_without_allocating(tmp_path):
    original, before = save(tmp_path), torch.cuda.memory_allocated()
    with torch.device("cuda"):
        model = from_pretrained(tmp_path)
    assert torch.cuda.memory_allocated() == before
    torch.testing.assert_close(
        materialize(model).state_dict(), original.cuda().state_dict(), rtol=0, atol=0
    )


def test_files_may_be_deleted_but_not_rewritten(tmp_path):
    original = save(tmp_path / "deleted")
    model = from_pretrained(tmp_path / "deleted")
    shutil.rmtree(tmp_path / "deleted")
    assert torch.equal(materialize(model).lm_head.weight, original.lm_head.weight)

    save(tmp_path)
    model = from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"other")
    with pytest.raises(InvalidInput, match=r"model\.safetensors changed"):
        materialize(model)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def only_pickle(folder, content):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin")
    return folder / "pytorch_model.bin"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


DAMAGE = {
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "Cannot read the config": lambda f: (f / "config.json").write_text("{"),
    "has no weights": lambda f: (f / "model.safetensors").unlink(),
    "model.safetensors is truncated": lambda f: truncate(f / "model.safetensors"),
    "not a safetensors file": lambda f: (f / "model.safetensors").write_text("version lfs"),
    "No weight in": lambda f: save_file({"other": torch.ones(2)}, f / "model.safetensors"),
    "bin is truncated": lambda f: truncate(only_pickle(f, {"a": torch.ones(2)})),
    "other than tensors": lambda f: only_pickle(f, RunsCode(f / "ran")),
    "not a state dict": lambda f: only_pickle(f, [torch.ones(2)]),
    "Pass model_class": lambda f: edit_config(f, architectures=["pipeline"]),
    "code of its own": lambda f: edit_config(
        f, model_type="novel", auto_map={"AutoConfig": "novel.Config"}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_folder(message, tmp_path):
    save(tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises(InvalidInput, match=message):
        from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_class", [None, transformers.AutoModelForCausalLM])
def test_an_activation_that_transformers_does_not_know(model_class, tmp_path):
    save(tmp_path)
    edit_config(tmp_path, hidden_act="novel")
    with pytest.raises(InvalidInput, match="Transformers does not know 'novel'"):
        from_pretrained(tmp_path, model_class=model_class)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"LORA"', '"NOVEL"', "peft does not know 'NOVEL'"),
        ("{", "{,", r"adapter_config.json is not JSON \(.*line 1"),
        ("base_model_name_or_path", "base", "names no base model"),
    ],
)
def test_damaged_adapter_config(old, new, message, tmp_path):
    peft = pytest.importorskip("peft")
    if new == '"NOVEL"' and is_before("peft", "0.19"):
        message = "pip install -U peft"
    base = type(save(tmp_path / "base")).from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text().replace(old, new, 1))
    with pytest.raises(Unsupported if "-U" in message else InvalidInput, match=message):
        from_pretrained(tmp_path)


def test_damaged_shards(tmp_path):
    save(tmp_path, max_shard_size="8KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(second, first)
    with pytest.raises(InvalidInput, match=f"{first.name}, which lacks it"):
        from_pretrained(tmp_path)
    first.unlink()
    with pytest.raises(InvalidInput, match=f"{first.name}, which is missing"):
        from_pretrained(tmp_path)


def test_missing_expert_is_refused(tmp_path):
    save(tmp_path, "MixtralForCausalLM")
    path = tmp_path / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if "experts.1.w1" not in k}, path)
    with pytest.raises(InvalidInput, match="MixtralForCausalLM"):
        from_pretrained(tmp_path)


def test_missing_weight_that_nothing_initializes_is_refused(tmp_path):
    class Gated(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.gate = torch.nn.Parameter(torch.ones(3))

    save(tmp_path)
    with pytest.raises(InvalidInput, match="no fitting gate"):
        from_pretrained(tmp_path, model_class=Gated)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hiden_size": 3}, InvalidInput, "hiden_size is not an option"),
        ({"dtype": "int8"}, InvalidInput, "floating-point"),
        ({"model_class": torch.nn.Linear}, InvalidInput, "model_class is"),
        ({"model_class": transformers.AutoModelForCTC}, InvalidInput, "has no model for"),
        ({"gguf_file": "model.gguf"}, Unsupported, "gguf_file"),
    ],
)
def test_bad_option(options, error, message, tmp_path):
    save(tmp_path)
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path, **options)


def test_adapters_new_tokens_and_saving_on_a_lazy_model(tmp_path):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(70)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))

    cls = type(save(tmp_path))
    from_pretrained(tmp_path).save_pretrained(tmp_path / "copy")
    model, stock = adapt(from_pretrained(tmp_path)), adapt(cls.from_pretrained(tmp_path / "copy"))
    assert is_lazy(model.base_model.model.model.layers[0].mlp.up_proj.weight)
    torch.testing.assert_close(materialize(model).state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_language_model_out_of_a_multimodal_checkpoint(tmp_path):
    text = architectures.ARCHITECTURES["LlamaForCausalLM"] | {"num_local_experts": 2}
    vision = architectures.ARCHITECTURES["ViTForImageClassification"]
    config = transformers.Llama4Config(
        text_config=text | {"intermediate_size_mlp": 24},
        vision_config=vision | dict.fromkeys(("vision_output_dim", "projector_input_dim"), 16),
    )
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(tmp_path)
    auto = transformers.AutoModelForCausalLM
    assert_as_stock(tmp_path, auto, auto)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_pickled_weights_that_were_packed_again(compression, tmp_path):
    state = save(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(state, tmp_path / "first.bin")
    with (
        zipfile.ZipFile(tmp_path / "first.bin") as first,
        zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w", compression) as second,
    ):
        for name in first.namelist():
            second.writestr(name, first.read(name))
    torch.testing.assert_close(materialize(from_pretrained(tmp_path)).state_dict(), state)


def test_pickled_weights_are_not_read_early(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save(save(tmp_path).state_dict(), path)
    model = from_pretrained(tmp_path, use_safetensors=False)
    path.write_bytes(b"")
    with pytest.raises(InvalidInput, match="changed after"):
        materialize(model)


def test_weights_that_the_config_puts_in_a_subfolder(tmp_path):
    cls = type(save(tmp_path))
    save(tmp_path / "tuned")
    edit_config(tmp_path, transformers_weights="tuned/model.safetensors")
    assert_as_stock(tmp_path, cls)
    edit_config(tmp_path / "tuned", transformers_weights="../model.safetensors")
    with pytest.raises(InvalidInput, match="outside the model's folder"):
        from_pretrained(tmp_path / "tuned")


def test_weights_in_the_extra_files_of_a_config_class(tmp_path, monkeypatch):
    model = save(tmp_path)
    monkeypatch.setattr(type(model.config), "extra_files", ["norm.safetensors"], raising=False)
    state, key = load_file(tmp_path / "model.safetensors"), "model.norm.weight"
    save_file({key: state.pop(key)}, tmp_path / "norm.safetensors")
    save_file(state, tmp_path / "model.safetensors")
    assert torch.equal(
        materialize(from_pretrained(tmp_path)).state_dict()[key], model.state_dict()[key]
    )


@loads_adapters
@pytest.mark.parametrize("folder", ["base", "adapter"])
def test_an_adapter_is_applied_as_by_the_stock_loader(tmp_path, folder):
    peft = pytest.importorskip("peft")
    cls, tokens = type(save(tmp_path / "base")), torch.arange(6)[None]
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    base = cls.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, settings).save_pretrained(tmp_path / folder)
    model = from_pretrained(tmp_path / folder, dtype=torch.bfloat16)
    stock = cls.from_pretrained(tmp_path / folder, dtype=torch.bfloat16)
    assert all(is_lazy(p) for name, p in model.named_parameters() if "lora" not in name)
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in stock.parameters()
    ]
    ours = materialize(model).state_dict()
    torch.testing.assert_close(ours, stock.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(tokens).logits, stock(tokens).logits)


def test_a_models_own_generate_is_used_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    save(tmp_path)
    (tmp_path / "custom_generate").mkdir()
    (tmp_path / "custom_generate/generate.py").write_text("def generate(model): return model\n")
    model = from_pretrained(tmp_path, trust_remote_code=True)
    assert model.generate() is model
    assert "generate" not in vars(from_pretrained(tmp_path))
