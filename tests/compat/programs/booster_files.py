"""The Booster's files: their layout, what it refuses, and the memory that it takes."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, LowLevelZeroPlugin, TorchFSDPPlugin
from colossalai.lazy import LazyInitContext
from colossalai.nn.lr_scheduler import CosineAnnealingWarmupLR
from colossalai.nn.optimizer import HybridAdam
from colossalai.quantization import BnbQuantizationConfig
from colossalai.utils import get_current_device
from torch import nn
from torch.testing import assert_close

from overbrim import CheckpointError, InvalidInput
from overbrim.platform.heap import trim_heap
from tests.checkpoints.measuring import MIB, status_bytes
from tests.compat.applications import llama, lora
from tests.compat.programs.booster_names import boosted
from tests.compat.programs.common import Net, batch, loss_of
from tests.support.quantized import round_matrices

FIXTURE = Path(__file__).parents[1] / "colossalai-0.5"
EXACT = {"rtol": 0, "atol": 0}


def folder(name):
    return Path(f"files-{dist.get_world_size()}/{name}")


def trained(plugin, steps=1, build=Net):
    booster, model, optimizer = boosted(plugin, build)
    for step in range(steps):
        booster.backward(loss_of(model(batch(step))), optimizer)
        optimizer.step()
    return booster, model, optimizer


def check_a_run_of_colossalai_moves_over_midway():
    """ColossalAI 0.5.0 wrote these after four of eight steps, with LowLevelZeroPlugin in fp32.

    It ran on a CPU with torch's AdamW, and torch 2.5's rule for a cosine's first step. The
    safetensors hold what its ``use_async`` hands to its writer.
    """
    for saved_optimizer in ("optimizer", "optimizer.pt", "optimizer.safetensors"):
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
        model[0].bias.requires_grad_(False)
        optimizer = HybridAdam(model.parameters())
        scheduler = CosineAnnealingWarmupLR(optimizer, 100)
        booster = Booster(plugin=LowLevelZeroPlugin(precision="fp32"))
        model, optimizer, *_ = booster.boost(model, optimizer)
        booster.load_model(model, FIXTURE / "model")
        booster.load_optimizer(optimizer, FIXTURE / saved_optimizer)
        booster.load_lr_scheduler(scheduler, FIXTURE / "scheduler.pt")
        for step in range(4, 8):
            rows = torch.arange(20.0).view(4, 5).mul(step + 1).sin().to(get_current_device())
            booster.backward(model(rows).square().mean(), optimizer)
            optimizer.step()
            scheduler.step()
        final = safetensors.torch.load_file(FIXTURE / "final.safetensors")
        assert_close(dict(model.state_dict()), final, rtol=0, atol=1e-6)

    options = {"shard": True, "size_per_shard": 1e-4}
    booster.save_model(model, folder("moved/model"), prefix="run", **options)
    booster.save_optimizer(optimizer, folder("moved/optimizer"), **options)
    for part in ("model", "optimizer"):
        ours, theirs = (
            sorted(path.name for path in (root / part).iterdir())
            for root in (folder("moved"), FIXTURE)
        )
        assert ours == theirs


def check_every_layout_loads_with_another_plugin():
    booster, model, optimizer = trained(GeminiPlugin(initial_scale=4, growth_interval=1))
    weights, state = model.state_dict(only_rank_0=False), optimizer.state_dict()
    booster.backward(loss_of(model(batch(1))), optimizer)  # Parameters now read as gradients.
    for shard in (False, True):
        for safe in (False, True):
            at, options = folder(f"{shard}-{safe}"), {"shard": shard, "size_per_shard": 0.002}
            # A folder may hold both.
            paths = (at, at) if shard else (at / "model", at / "optimizer")
            booster.save_model(model, paths[0], use_safetensors=safe, **options)
            booster.save_optimizer(optimizer, paths[1], use_async=safe, **options)
            other, loaded, its_optimizer = trained(LowLevelZeroPlugin(initial_scale=2), shard)
            other.load_model(loaded, paths[0])
            other.load_optimizer(its_optimizer, paths[1])
            assert_close(loaded.state_dict(), weights, **EXACT)
            assert_close(its_optimizer.state_dict(), state, **EXACT)
    plain = Net()
    plain.load_state_dict(saved := torch.load(folder("False-False/model")))
    assert saved["head.weight"].data_ptr() == saved["blocks.0.linear.weight"].data_ptr()
    assert_close(torch.load(folder("False-False/optimizer")), state, **EXACT)
    booster.load_model(plain := Net(), folder("True-True"))
    booster.load_optimizer(adam := torch.optim.AdamW(plain.parameters()), folder("True-True"))
    assert_close((plain.state_dict(), adam.state_dict()["state"]), (weights, state["state"]))


def check_a_refused_load_changes_nothing():
    booster, model, optimizer = trained(TorchFSDPPlugin())
    at, before = folder("refused"), (model.state_dict(), optimizer.state_dict())
    booster.save_model(model, at / "sharded", shard=True, size_per_shard=0.001)
    booster.save_optimizer(optimizer, at / "optimizer")
    if dist.get_rank() == 0:
        other = Net().state_dict()
        torch.save(Net(7).state_dict(), at / "narrow")
        torch.save(other | {"more": torch.ones(1)}, at / "more")
        torch.save({"head.bias": other["head.bias"]}, at / "part")
        torch.save(torch.optim.SGD(Net().parameters()).state_dict(), at / "sgd")
        torch.save(torch.optim.AdamW(Net().head.parameters()).state_dict(), at / "few")
        shutil.copytree(at / "sharded", at / "cut")
        (last := max((at / "cut").glob("*.bin"))).write_bytes(last.read_bytes()[:-100])
        (at / "outside.index.json").write_text(json.dumps({"weight_map": {"head.bias": "../x"}}))
    for load, into, name, message in (
        (booster.load_model, model, "narrow", "size mismatch for blocks.0.gain"),
        (booster.load_model, model, "more", "Unexpected key.*more"),
        (booster.load_model, model, "part", "Missing key.*blocks.0.gain"),
        (booster.load_model, model, "cut", "Cannot read.*pytorch_model-0"),
        (booster.load_model, model, "outside.index.json", "outside the model's folder"),
        (booster.load_model, model, "optimizer", "not the state of a model"),
        (booster.load_optimizer, optimizer, "more", "not the state of an optimizer"),
        (booster.load_optimizer, optimizer, "sharded", "0 checkpoints of an optimizer"),
        (booster.load_optimizer, optimizer, "sgd", "has no betas"),
        (booster.load_optimizer, optimizer, "few", r"groups of sizes \[2\]"),
    ):
        with pytest.raises(CheckpointError, match=message):
            load(into, at / name)
    assert_close((model.state_dict(), optimizer.state_dict()), before, **EXACT)
    booster.load_model(model, at / "part", strict=False)
    assert_close(model.state_dict(), before[0] | torch.load(at / "part"), **EXACT)

    booster.save_model(model, at / "sharded", shard=True)  # No earlier shard is left.
    assert len(list((at / "sharded").iterdir())) == 2
    with pytest.raises(CheckpointError, match="it is a folder"):
        booster.save_model(model, at / "sharded")


def check_a_quantized_base_loads_after_boost_and_resumes():
    base, at = llama.build(), folder("quantized")
    base.save_pretrained(at / "base")
    booster = Booster(plugin=TorchFSDPPlugin())
    model = type(base)(base.config)
    optimizer = HybridAdam(model.parameters())  # The adapters join it.
    bits = BnbQuantizationConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", skip_modules=["lm_head"]
    )
    model = booster.enable_lora(model, None, lora.lora_config(), bits)
    model, optimizer, *_ = booster.boost(model, optimizer)
    tokens = llama.dataset(1).to(get_current_device())
    model(tokens)
    booster.load_model(model, at / "base")
    plain = round_matrices(base, "nf4").to(tokens.device)
    assert_close(model(tokens).logits, untrained := plain(tokens).logits)

    booster.backward(model(tokens, labels=tokens).loss, optimizer)
    optimizer.step()
    logits = model(tokens).logits
    assert not torch.allclose(logits, untrained, atol=1e-4)
    booster.save_model(model, at / "both", shard=True)
    booster.save_lora_as_pretrained(model, at / "adapters")
    assert "model.layers.0.mlp.up_proj.weight" in torch.load(at / "both/pytorch_model-00001.bin")
    optimizer.step()
    booster.load_model(model, at / "both")
    assert_close(model(tokens).logits, logits, **EXACT)
    resumed = booster.enable_lora(plain, at / "adapters")
    assert isinstance(resumed, peft.PeftModel) and resumed.get_nb_trainable_parameters()[0]
    assert_close(resumed(tokens).logits, logits)


def check_loaders_find_the_latest_save_in_a_folder():
    at, plain = folder("latest"), llama.build()
    booster, model, optimizer = boosted(TorchFSDPPlugin(), llama.build)
    tokens = llama.dataset(1).to(get_current_device())
    saves = [(True, True, ""), (True, False, ""), (False, True, "model.safetensors")]
    for shard, safe, name in [*saves, (False, False, "pytorch_model.bin"), saves[0]]:
        booster.backward(model(tokens, labels=tokens).loss, optimizer)
        optimizer.step()
        booster.save_model(model, at / name, shard=shard, use_safetensors=safe)
        booster.load_model(plain, at)
        for loaded in (plain, type(plain).from_pretrained(at)):
            assert_close(loaded.state_dict(), model.state_dict(), **EXACT)
    for shard, name in ((True, ""), (False, "pytorch_optim.bin")):
        booster.backward(model(tokens, labels=tokens).loss, optimizer)
        optimizer.step()
        booster.save_optimizer(optimizer, at / name, shard=shard)
    booster.load_optimizer(adam := torch.optim.AdamW(plain.parameters()), at)
    assert_close(adam.state_dict()["state"], optimizer.state_dict()["state"], **EXACT)


def check_an_older_adapter_is_not_loaded():
    at, booster = folder("adapters"), Booster(plugin=TorchFSDPPlugin())
    model = booster.enable_lora(llama.build(), None, lora.lora_config())
    model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters()))
    tokens = llama.dataset(1).to(get_current_device())
    for safe in (True, False):
        booster.backward(model(tokens, labels=tokens).loss, optimizer)
        optimizer.step()
        booster.save_lora_as_pretrained(model, at, use_safetensors=safe)
    loaded = peft.PeftModel.from_pretrained(llama.build(), at).to(tokens.device)
    assert_close(loaded(tokens).logits, model(tokens).logits)
    booster, whole, _ = boosted(TorchFSDPPlugin(), llama.build)
    with pytest.raises(InvalidInput, match="holds a PEFT adapter"):
        booster.save_model(whole, at, shard=True)
    assert not (at / "config.json").exists()


def check_files_pass_through_little_memory():
    """The weights take 40 MiB and the state 80; the bound is a shard file and a chunk."""
    with LazyInitContext():
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(10)))
    chunks = {dist.get_world_size(): {"chunk_size": 2 * MIB}}
    booster = Booster(plugin=GeminiPlugin(chunks, precision="bf16", offload_param_frac=1))
    model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters()))
    booster.backward(model(batch(0, width=1024)).sum(), optimizer)
    optimizer.step()
    model(batch(0, width=1024))  # Waits for the update.
    rises = {}
    for shard, safe in ((True, True), (False, False)):
        at, options = folder("large"), {"shard": shard, "size_per_shard": 8}
        for call, given, more in (
            (booster.save_model, model, options | {"use_safetensors": safe}),
            (booster.load_model, model, {}),
            (booster.save_optimizer, optimizer, options),
            (booster.load_optimizer, optimizer, {}),
        ):
            trim_heap()
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before = status_bytes("VmRSS")
            call(given, at / f"{type(given).__name__}-{shard}", **more)
            rises[call.__name__, shard] = (status_bytes("VmHWM") - before) // MIB
    assert max(rises.values()) <= 8 + 4, rises
    if dist.get_rank() == 0:
        shutil.rmtree(at)
