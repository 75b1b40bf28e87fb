"""Resuming from what other backends and optimizers wrote: all of the state, or an error."""

import os
import pickle
import shutil
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import fsdp_utils
from torch.distributed.checkpoint import state_dict as by_name
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    OptimStateKeyType,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

import overbrim
from overbrim.engine.preparation.api import engine_of
from tests.integrations import test_accelerate as accelerate
from tests.integrations import test_lightning as lightning
from tests.integrations.test_trainer import (
    assert_same,
    barrier,
    launched,
    seeded,
    trainer_for,
    weights,
)
from tests.support.metered import on_cpu
from tests.support.training import no_whole_copies, on_ranks, place

FULL, SHARDED = StateDictType.FULL_STATE_DICT, StateDictType.SHARDED_STATE_DICT
SHORT = {"max_steps": 3, "save_steps": 2, "gradient_accumulation_steps": 1}


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def small():
    return seeded(num_hidden_layers=1, tie_word_embeddings=True)


def with_lora():
    import peft

    return peft.get_peft_model(small(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def resumed(model, checkpoint, **changes):
    trainer = trainer_for(True, model, checkpoint.parent, save_strategy="no", **SHORT | changes)
    trainer.train(str(checkpoint))
    return trainer


def copy_without(source, target, *patterns):
    barrier()
    if place()[0] == 0:
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(*patterns))
    barrier()
    return target


def save_as_fsdp(twin, model, optimizer, folders, **options):
    """Put the state into ``twin`` under FSDP2, and let Accelerate write it in each form."""
    twin.load_state_dict(model.state_dict())
    fully_shard(twin, mesh=init_device_mesh("cpu", (place()[1],)))
    state = by_name.get_optimizer_state_dict(model, optimizer)
    params = dict(twin.named_parameters())
    groups = [g | {"params": [params[name] for name in g["params"]]} for g in state["param_groups"]]
    sharded, whole = torch.optim.AdamW(groups), by_name.StateDictOptions(full_state_dict=True)
    state = pickle.loads(pickle.dumps(state))  # torch would shard the live optimizer's own.
    by_name.set_optimizer_state_dict(twin, sharded, state, options=whole)
    for kind, folder in folders.items():
        plugin = SimpleNamespace(
            fsdp_version=2, state_dict_type=kind, state_dict_config=SimpleNamespace()
        )
        fsdp_utils.save_fsdp_model(plugin, PartialState(), twin, folder, **options)
        fsdp_utils.save_fsdp_optimizer(plugin, PartialState(), sharded, twin, folder)
    barrier()


def _trainer_from_fsdp(home, build, left_out):
    plain, folders = home / "checkpoint-2", {FULL: home / "full", SHARDED: home / "sharded"}

    class AlsoAsFsdp(hf.TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, **_):
            if state.global_step == 2:
                copy_without(plain, folders[FULL], "optimizer.pt", *left_out)
                copy_without(plain, folders[SHARDED], "optimizer.pt", "*.safetensors", "*config*")
                save_as_fsdp(build(), model, optimizer.optimizer, folders, adapter_only=True)

    stock = trainer_for(False, build(), home, given={"callbacks": [AlsoAsFsdp]}, **SHORT)
    stock.train()
    saved = torch.load(folders[FULL] / "pytorch_model_fsdp.bin", weights_only=False)
    if any(isinstance(value, DTensor) for value in saved.values()):
        # Accelerate 1.11 writes only the first rank's shard of an adapter.
        with pytest.raises(overbrim.OverbrimError, match="DTensor"):
            resumed(build(), folders.pop(FULL))
    for folder in folders.values():
        with no_whole_copies():
            ours = resumed(build(), folder)
        assert_same(weights(ours), weights(stock))
    if build is small:
        ends = [weights(resumed(build(), path, bf16=True)) for path in (plain, folders[SHARDED])]
        torch.testing.assert_close(*ends, rtol=0, atol=0)


# Without the exported adapter, the weights must come from pytorch_model_fsdp.bin.
@pytest.mark.parametrize(("build", "left_out"), [(small, []), (with_lora, ["*.safetensors"])])
@on_cpu
def test_the_trainer_resumes_from_fsdp(ranks, tmp_path, build, left_out):
    on_ranks(ranks, 2, launched, _trainer_from_fsdp, tmp_path, build, left_out)


def test_an_adapter_with_resized_embeddings_resumes(tmp_path):
    import peft

    def build():
        model = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(60, mean_resizing=False)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, modules_to_save=["embed_tokens"]))

    seeded(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    (stock := trainer_for(False, build(), tmp_path, **SHORT)).train()
    assert_same(weights(resumed(build(), tmp_path / "checkpoint-2")), weights(stock))


def _accelerator(ours, kind=torch.optim.AdamW, model=None):
    accelerator, model = accelerate.accelerator_for(ours), model or accelerate.network()
    optimizer = kind(model.parameters(), lr=1e-2, eps=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator, *accelerator.prepare(model, optimizer, schedule)[:2]


def _accelerator_from_fsdp(home):
    stock, model, optimizer = _accelerator(False)
    accelerate.epoch(stock, [model], [optimizer])
    stock.save_state(home / "plain")
    folders = {
        kind: copy_without(home / "plain", home / kind.name, "optimizer.*", "model.*")
        for kind in (FULL, SHARDED)
    }
    save_as_fsdp(accelerate.network(), stock.unwrap_model(model), optimizer.optimizer, folders)
    accelerate.epoch(stock, [model], [optimizer])
    expected = accelerate.state(stock, model)

    for folder in folders.values():
        ours, model, optimizer = _accelerator(True)
        ours.load_state(folder)
        accelerate.epoch(ours, [model], [optimizer])
        assert_same(accelerate.state(ours, model), expected)

    # One rank sees a folder that lacks a shard. Both raise, and neither has loaded anything.
    broken = copy_without(folders[SHARDED], home / "broken", "__1_0.distcp")
    with pytest.raises(overbrim.CheckpointError, match=r"__1_0\.distcp is missing or truncated"):
        ours.load_state(broken if place()[0] else folders[SHARDED])
    assert_same(accelerate.state(ours, model), expected)
    barrier()


@on_cpu
def test_the_accelerator_resumes_from_fsdp(ranks, tmp_path):
    on_ranks(ranks, 2, launched, _accelerator_from_fsdp, tmp_path)


class Grouped(lightning.Regression):
    """Its groups list parameters of one shape in another order than the model does."""

    def configure_optimizers(self):
        params = list(self.parameters())[::-1]
        groups = [{"params": [p for p in params if p.dim() == dim]} for dim in (2, 1)]
        return torch.optim.AdamW(groups, lr=1e-2, eps=1e-4)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_lightning_resumes_from_fsdp(tmp_path):
    def fit(ours, start=None, **changes):
        trainer = lightning.trainer_for(ours, tmp_path, limit_train_batches=2, **changes)
        return lightning.fit(trainer, Grouped(), start)

    first = fit(False, max_epochs=1)
    first.trainer.save_checkpoint(tmp_path / "plain.ckpt")
    stock, plain = fit(False, tmp_path / "plain.ckpt"), torch.load(tmp_path / "plain.ckpt")
    named = by_name.get_optimizer_state_dict(first, first.trainer.optimizers[0])

    # These are the steps of Lightning's FSDPStrategy, which needs a GPU.
    numbered = FullyShardedDataParallel.rekey_optim_state_dict(
        named, OptimStateKeyType.PARAM_ID, first
    )
    scale = torch.amp.GradScaler("cpu", init_scale=8.0).state_dict()
    full = plain | {"optimizer_states": [numbered], "FSDPPrecision": scale}
    torch.save(full, tmp_path / "full.ckpt")
    del plain["optimizer_states"]
    large = {"model": plain.pop("state_dict"), "optimizer_0": named}
    dcp.save(large, checkpoint_id=tmp_path / "sharded.ckpt", no_dist=True)
    torch.save(plain, tmp_path / "sharded.ckpt/meta.pt")

    for name in ("full.ckpt", "sharded.ckpt"):
        lightning.assert_same(fit(True, tmp_path / name), stock)
    half = fit(True, tmp_path / "full.ckpt", precision="16-true")
    assert engine_of(half, "").loss_scale_state()["value"] == 8.0

    torch.save(full | {"optimizer_states": [numbered] * 2}, tmp_path / "two.ckpt")
    with pytest.raises(overbrim.CheckpointError, match="has 2 optimizers"):
        fit(True, tmp_path / "two.ckpt")
    touch(tmp_path / "zero.ckpt/checkpoint/mp_rank_00_model_states.pt")
    with pytest.raises(overbrim.CheckpointError, match="DeepSpeed"):
        fit(True, tmp_path / "zero.ckpt")


class Swapped(lightning.Regression):
    """Its one group has a norm's weight and bias, of one shape, in each other's places."""

    names_saved_groups = False

    def named_in_order(self):
        named = list(self.named_parameters())
        named[2], named[3] = named[3], named[2]
        return dict(named)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.named_in_order().values(), lr=1e-2, eps=1e-4)

    def on_load_checkpoint(self, checkpoint):
        if self.names_saved_groups:
            (group,) = checkpoint["optimizer_states"][0]["param_groups"]
            group["param_names"] = list(self.named_in_order())


def test_lightning_refuses_numbers_that_could_be_fsdps_or_torchs(tmp_path):
    def fit(ours, module, start=None, **changes):
        trainer = lightning.trainer_for(ours, tmp_path, limit_train_batches=2, **changes)
        return lightning.fit(trainer, module, start)

    fit(False, Swapped(), max_epochs=1).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(overbrim.CheckpointError, match="the shapes suit both"):
        fit(True, Swapped(), path)
    (told := Swapped()).names_saved_groups = True
    lightning.assert_same(fit(True, told, path), fit(False, Swapped(), path))


@pytest.fixture
def _own_overrides():
    """The stock Trainer asks for fp32 embeddings in a table that all later optimizers read."""
    from bitsandbytes.optim import GlobalOptimManager

    yield
    GlobalOptimManager.get_instance().initialize()


def wide():
    """bitsandbytes quantizes the state of 4096 elements or more. 4160 is no multiple of 256."""
    return seeded(num_hidden_layers=1, hidden_size=80, intermediate_size=52)


def dequantized(optimizer):
    """Return the state of a bitsandbytes optimizer in torch's form, by that package's own code."""
    from bitsandbytes.functional import dequantize_blockwise

    def moment(state, n):
        if f"absmax{n}" not in state:
            return state[f"state{n}"].cpu().clone()
        parts = {"absmax": state[f"absmax{n}"], "code": state[f"qmap{n}"], "blocksize": 256}
        return dequantize_blockwise(state[f"state{n}"], **parts).cpu()

    states = [optimizer.state[p] for group in optimizer.param_groups for p in group["params"]]
    assert {state["state1"].dtype for state in states} == {torch.uint8, torch.float32}
    return {
        key: {"step": torch.tensor(float(state["step"]))}
        | {"exp_avg": moment(state, 1), "exp_avg_sq": moment(state, 2)}
        for key, state in enumerate(states)
    }


@pytest.mark.filterwarnings("ignore:optim=", "ignore:Paged optimizers")
@pytest.mark.usefixtures("_own_overrides")
def test_the_trainer_resumes_from_bitsandbytes(tmp_path):
    options = {"optim": "paged_adamw_32bit"}
    (stock := trainer_for(False, small(), tmp_path / "32", **SHORT | options)).train()
    assert_same(weights(resumed(small(), tmp_path / "32/checkpoint-2", **options)), weights(stock))

    options = {"optim": "paged_adamw_8bit", "bf16": True}
    (stock := trainer_for(False, wide(), tmp_path, **SHORT | options | {"max_steps": 2})).train()
    twin = copy_without(tmp_path / "checkpoint-2", tmp_path / "twin")
    groups = stock.optimizer.state_dict()["param_groups"]
    plain = {"state": dequantized(stock.optimizer.optimizer), "param_groups": groups}
    torch.save(plain, twin / "optimizer.pt")
    ends = [resumed(wide(), path, **options) for path in (tmp_path / "checkpoint-2", twin)]
    torch.testing.assert_close(*map(weights, ends), rtol=0, atol=0)
    assert {state["step"].item() for state in ends[0].optimizer.state.values()} == {3}


def save_as_torchao(path):
    """Rewrite bitsandbytes' file with the tensor subclass of torchao, which is not installed."""
    module = ModuleType("torchao.optim.subclass_8bit")
    members = {"__module__": module.__name__, "__torch_dispatch__": classmethod(lambda *_: None)}
    module.OptimState8bit = kind = type("OptimState8bit", (torch.Tensor,), members)
    saved = torch.load(path)
    for state in saved["state"].values():
        parts = state.pop("__bnb_optimizer_quant_state__")
        for n, key in enumerate(["exp_avg", "exp_avg_sq"], 1):
            state[key] = codes = parts[f"state{n}"]
            if codes.dtype == torch.uint8:
                state[key] = torch.Tensor._make_wrapper_subclass(kind, codes.shape)
                vars(state[key]).update(codes=codes, scale=parts[f"absmax{n}"])
                state[key].qmap = parts[f"qmap{n}"]
    for group in saved["param_groups"]:
        group["lr"] = torch.tensor(group["lr"])
    with mock.patch.dict(sys.modules, dict.fromkeys(["torchao", module.__name__], module)):
        torch.save(saved, path)


@pytest.mark.parametrize(("width", "rewrite"), [(700, None), (768, save_as_torchao)])
def test_8_bit_moments_come_back_exactly_and_give_the_stock_step(tmp_path, width, rewrite):
    from bitsandbytes.optim import AdamW8bit

    def step(accelerator, model, optimizer):
        accelerator.backward(model(accelerate.DATA.to(accelerator.device)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        return accelerate.state(accelerator, model)

    stock = _accelerator(False, AdamW8bit, torch.nn.Linear(6, width))
    step(*stock)
    stock[0].save_state(tmp_path)
    moments, expected = dequantized(stock[2].optimizer), step(*stock)
    if rewrite is not None:
        rewrite(tmp_path / "optimizer.bin")
    ours = _accelerator(True, model=torch.nn.Linear(6, width))
    ours[0].load_state(tmp_path)
    torch.testing.assert_close(ours[2].state_dict()["state"], moments, rtol=0, atol=0)
    assert_same(step(*ours), expected)


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_the_trainer_refuses_state_that_it_cannot_load_and_changes_nothing(tmp_path):
    trainer_for(False, small(), tmp_path, **SHORT).train()
    source = tmp_path / "checkpoint-2"
    saved = torch.load(source / "optimizer.pt")
    first, second = saved["param_groups"]
    flat = {0: saved["state"][0] | {"exp_avg": torch.zeros(8)}}
    renamed = [first | {"params": ["model.absent"]}, second]
    regrouped = [first | {"params": ["lm_head.weight"]}, second | {"params": []}]
    cases = {
        "DeepSpeed.*weights alone": ("global_step2/mp_rank_00_model_states.pt", {}),
        "one rank's part of the state": ("optimizer_0_rank1.bin", saved),
        "scheduler.pt but no optimizer state": ("unknown.pt", saved),
        "layer-wise": ("optimizer.pt", LayerWiseDummyOptimizer().state_dict()),
        "two moments of shape": ("optimizer.pt", saved | {"state": flat}),
        "amsgrad=True": (
            "optimizer.pt",
            saved | {"param_groups": [first | {"amsgrad": True}, second]},
        ),
        "weights_only": ("optimizer.pt", saved | {"projector": SimpleNamespace()}),
        "model.absent": ("optimizer.bin", {"state": {}, "param_groups": renamed}),
        "other parameter groups": ("optimizer.bin", {"state": {}, "param_groups": regrouped}),
        "posix.getpid, which is not safe": ("optimizer_0/.metadata", os.getpid),
    }
    trainer = trainer_for(True, small(), tmp_path, **SHORT)
    before = weights(trainer)
    for number, (words, (name, content)) in enumerate(cases.items()):
        folder = copy_without(source, tmp_path / str(number), "optimizer.pt")
        touch(folder / name)
        if name.endswith(".metadata"):
            (folder / name).write_bytes(pickle.dumps(content))
        else:
            torch.save(content, folder / name)
        with pytest.raises(overbrim.CheckpointError, match=words):
            trainer.train(str(folder))
    with pytest.raises(overbrim.CheckpointError, match=r"no scheduler\.pt"):
        trainer.train(str(copy_without(source, tmp_path / "unscheduled", "scheduler.pt")))
    assert_same(weights(trainer), before)

    # Weights alone resume, and a checkpoint replaces whatever state its folder had.
    stale = [tmp_path / "checkpoint-3" / name for name in ("optimizer.bin", "global_step3/x")]
    for path in stale:
        touch(path)
    with pytest.warns(UserWarning, match="has only the weights"):
        trainer.train(str(copy_without(source, tmp_path / "bare", "optimizer.pt", "scheduler.pt")))
    assert not any(path.exists() for path in stale)


def test_the_accelerator_names_state_that_it_does_not_load(tmp_path):
    _accelerator(False)[0].save_state(plain := tmp_path / "plain")
    ours = _accelerator(True)[0]
    with pytest.raises(overbrim.CheckpointError, match=r"no scheduler\.bin"):
        ours.load_state(copy_without(plain, tmp_path / "unscheduled", "scheduler.bin"))
    touch(tmp_path / "zero/pytorch_model/mp_rank_00_model_states.pt")
    with pytest.raises(overbrim.CheckpointError, match="DeepSpeed"):
        ours.load_state(tmp_path / "zero")
    shutil.copy(plain / "scheduler.bin", plain / "scheduler_1.bin")
    with pytest.warns(UserWarning, match=r"scheduler_1\.bin is not loaded"):
        ours.load_state(plain)
