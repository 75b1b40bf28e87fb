"""Every keyword that the stock loaders name, against those loaders."""

import inspect
import re

import diffusers
import peft
import pytest
import torch
import transformers as hf
from tqdm import tqdm

import overbrim
from overbrim import lazy
from tests.integrations.test_diffusers import saved as save_unet
from tests.integrations.test_pretrained import RunsCode, save
from tests.integrations.test_pretrained_bitsandbytes import both_loaders, under_run
from tests.support.releases import loads_adapters

# A value for each keyword, other than its default where a local folder allows one.
SHARED = {
    **{"cache_dir": "unused", "force_download": True, "local_files_only": True, "token": False},
    **{"proxies": {}, "revision": "main", "subfolder": "inner", "variant": "other"},
    **{"use_safetensors": True, "ignore_mismatched_sizes": True, "output_loading_info": True},
    **{"dtype": torch.float16, "torch_dtype": torch.bfloat16, "device_map": "cpu"},
    **{"max_memory": {"cpu": "1GiB"}, "offload_folder": "unused", "offload_state_dict": True},
    **{"low_cpu_mem_usage": False, "disable_mmap": True, "quantization_config": None},
}
TRANSFORMERS = SHARED | {
    **{"config": None, "weights_only": False, "fusion_config": {}, "tqdm_class": tqdm},
    **{"offload_buffers": True, "adapter_kwargs": {"revision": "main"}, "adapter_name": "other"},
    **{"generation_config": hf.GenerationConfig(max_length=7), "trust_remote_code": True},
    **{"allow_all_kernels": True, "use_kernels": False, "kernel_config": None},
    **{"kernels_mode": None, "key_mapping": {"v_proj": "unknown"}},
    **{"attn_implementation": "eager", "experts_implementation": "eager", "code_revision": "main"},
    **{"mirror": "unused", "from_tf": False, "from_flax": False, "use_cache": False},
}
DIFFUSERS = SHARED | {"flashpack_kwargs": {}, "offload_state_dict": False}
DIFFUSERS |= {"dduf_entries": None, "from_flax": False}  # Older releases have these.
REFUSED = {
    **{"state_dict": {}, "gguf_file": "model.gguf", "use_flashpack": True, "tp_plan": "auto"},
    **dict.fromkeys(("tp_size", "distributed_config", "device_mesh", "parallel_config"), 2),
}


def keywords(loader):
    """Return the public names in a loader's signature, and those that it pops from ``kwargs``."""
    source = inspect.getsource(loader)
    names = set(re.findall(r'kwargs\.pop\(\s*"(\w+)"', source))
    for listed in re.findall(r"for name in \[(.*?)\]:\s+_ = kwargs\.pop", source, re.DOTALL):
        names.update(re.findall(r"\w+", listed))
    parameters = inspect.signature(loader).parameters.values()
    names.update(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    return sorted(name for name in names if not name.startswith("_"))


def assert_loads_as_stock(load, folder, model_class, **options):
    torch.manual_seed(0)
    results = load(folder, model_class=model_class, **options)
    torch.manual_seed(0)
    expected = model_class.from_pretrained(folder, **options)
    if options.get("output_loading_info"):
        assert results[1] == expected[1]
        results, expected = results[0], expected[0]
    assert type(results) is type(expected)
    assert all(lazy.is_lazy(p) for name, p in results.named_parameters() if "lora" not in name), (
        options
    )
    ours = overbrim.materialize(results).state_dict()
    torch.testing.assert_close(ours, expected.state_dict(), rtol=0, atol=0)
    if isinstance(expected, hf.PreTrainedModel):
        assert results.config.to_dict() == expected.config.to_dict()
        assert results.config._attn_implementation == expected.config._attn_implementation
        assert results.generation_config.to_dict() == expected.generation_config.to_dict()


@both_loaders
def test_every_keyword_of_transformers(tmp_path, load, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cls, auto = type(save(tmp_path)), hf.AutoModelForCausalLM
    save(tmp_path / "inner"), save(tmp_path, variant="other")
    for model_class, more in ((cls, []), (auto, keywords(auto.from_pretrained))):
        for name in {*keywords(cls.from_pretrained), *more, "use_cache"} - REFUSED.keys():
            assert_loads_as_stock(load, tmp_path, model_class, **{name: TRANSFORMERS[name]})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@both_loaders
def test_every_keyword_of_diffusers(tmp_path, load, monkeypatch):
    monkeypatch.chdir(save_unet(save_unet(tmp_path), variant="other"))
    save_unet(tmp_path / "inner")
    cls = diffusers.UNet2DModel
    for name in keywords(cls.from_pretrained) - REFUSED.keys():
        assert_loads_as_stock(load, tmp_path, cls, **{name: DIFFUSERS[name]})
    # Given this alone, the stock loader leaves the weights on the meta device.
    assert lazy.is_lazy(load(tmp_path, model_class=cls, offload_state_dict=True).conv_in.weight)


@pytest.mark.parametrize("name", REFUSED)
def test_a_keyword_that_rules_out_laziness_is_named(tmp_path, name):
    save(tmp_path)
    with pytest.raises(overbrim.Unsupported, match=name):
        overbrim.from_pretrained(tmp_path, **{name: REFUSED[name]})
    assert lazy.is_lazy(overbrim.from_pretrained(tmp_path, **{name: None}).lm_head.weight)


@loads_adapters
@both_loaders
def test_an_adapters_name_and_report(tmp_path, load):
    cls = type(save(tmp_path / "base"))
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(cls.from_pretrained(tmp_path / "base"), settings).save_pretrained(tmp_path)
    assert_loads_as_stock(load, tmp_path, cls, adapter_name="other", output_loading_info=True)


@both_loaders
def test_a_pickle_runs_its_code_only_without_weights_only(tmp_path, load):
    state = save(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    state.note = RunsCode(tmp_path / "ran")
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(overbrim.InvalidInput, match="other than tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
    model = overbrim.materialize(load(tmp_path, weights_only=False))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_limits_on_placement_are_not_dropped_silently(tmp_path, capsys):
    save(tmp_path)
    under_run(tmp_path, device_map="auto", max_memory={"cpu": "1GiB"})
    assert "in place of from_pretrained's max_memory" in capsys.readouterr().err
