"""DeepSpeed's and FSDP's configs, and the stock options for DDP, against plain PyTorch."""

import copy
import dataclasses
import json
import math
import os
import pickle
import socket
from datetime import timedelta
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradScalerKwargs,
    InitProcessGroupKwargs,
)
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import nn
from torch.utils.data import DataLoader

import overbrim
from overbrim.engine import engine_of
from overbrim.integrations.backends import deepspeed_optim, fsdp, translation
from overbrim.integrations.backends.deepspeed import DeepSpeedConfig
from overbrim.integrations.run import deepspeed_launcher
from overbrim.integrations.transformers import Trainer
from overbrim.optim.scaler import ScaleSchedule
from overbrim.platform import run_flags
from tests.integrations.test_accelerate import DATA, accelerator_for, adamw, network
from tests.integrations.test_trainer import (
    CONFIG,
    arguments,
    assert_same,
    barrier,
    launched,
    logged,
    records,
    seeded,
    weights,
)
from tests.support.training import on_ranks, place, working_dtypes

ONE_AND_TWO = [pytest.param(1, marks=pytest.mark.any_device), 2]
AUTO = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "sub_group_size": 1e9,
        "stage3_prefetch_bucket_size": "auto",
    },
}
ADAMW = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
DECAY = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(
        ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
    ),
}
# The shares of the highest rate that DeepSpeed 0.20's WarmupDecayLR gives, for 3 of 6 steps.
DECAY_SHARES = [0, 0, math.log(2, 3), 1, 1, 2 / 3, 1 / 3]


@pytest.fixture(autouse=True)
def _fresh_state():
    run_flags.say_once.cache_clear()
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def translated(model, folder, config, *, own=CONFIG, given=None, **changes):
    """Outside ``overbrim run``, the arguments' constructor would want DeepSpeed."""
    settings = arguments(folder, **changes)
    settings.deepspeed = config
    return Trainer(model, settings, train_dataset=records(20), overbrim_config=own, **given or {})


def with_lora():
    return peft.get_peft_model(seeded(), peft.LoraConfig(r=2, target_modules="all-linear"))


def _optimizer_and_scheduler(folder, build):
    model = build()
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, eps=1e-4, weight_decay=0.1)
    pair = optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, DECAY_SHARES.__getitem__)
    settings = arguments(folder / "stock", save_strategy="no")
    stock = hf.Trainer(model, settings, train_dataset=records(20), optimizers=pair)
    stock.train()

    config = AUTO | {"optimizer": ADAMW, "scheduler": DECAY}
    own = dataclasses.replace(CONFIG, activations="recompute")
    ours = translated(build(), folder / "ours", config, own=own, warmup_steps=3)
    ours.train()
    keys = "loss", "learning_rate", "grad_norm"
    assert_same(logged(ours, *keys), logged(stock, *keys))
    assert_same(weights(ours), weights(stock))
    barrier()
    resumed = translated(build(), folder / "again", config, warmup_steps=3, save_strategy="no")
    resumed.train(str(folder / "ours/checkpoint-3"))
    assert_same(weights(resumed), weights(stock))


@pytest.mark.parametrize("build", [seeded, with_lora])
@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_the_trainer_follows_the_optimizer_and_scheduler(ranks, tmp_path, count, build):
    on_ranks(ranks, count, launched, _optimizer_and_scheduler, tmp_path, build)


@pytest.mark.any_device
def test_numbers_in_the_config_set_the_arguments_that_are_left_alone(tmp_path, capsys):
    chosen = {"max_grad_norm": 0.25, "gradient_accumulation_steps": 3, "save_strategy": "no"}
    stock = hf.Trainer(seeded(), arguments(tmp_path, **chosen), train_dataset=records(20))
    stock.train()
    config = {"train_batch_size": 6, "gradient_clipping": 0.25, "tensorboard": {"enabled": True}}
    nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path / "nvme")}}
    # As an editor on Windows saves it.
    (file := tmp_path / "zero.json").write_text(
        json.dumps(config | {"zero_optimization": nvme, "_comment": "é"}), "utf-8-sig"
    )
    defaults = {"max_grad_norm": 1.0, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    own = dataclasses.replace(CONFIG, state="disk")
    ours = translated(seeded(), tmp_path, str(file), own=own, **defaults)
    ours.train()
    assert_same(weights(ours), weights(stock))
    assert overbrim.stats(ours.model).disk_bytes > 0
    assert capsys.readouterr().err.count("overbrim: ") == 1
    assert not ours.is_deepspeed_enabled and ours.accelerator.state.deepspeed_plugin.zero_stage == 0
    assert Path(ours.args.deepspeed) == file and not copy.deepcopy(ours.args).deepspeed
    assert pickle.loads(pickle.dumps(ours.args.deepspeed)).__class__ is dict


@pytest.mark.any_device
def test_precision_comes_from_the_config(tmp_path):
    def trained(config, **changes):
        trainer = translated(seeded(), tmp_path, config, max_steps=2, **changes)
        trainer.train()
        return trainer

    ours, expected = trained({"bf16": {"enabled": True}}), trained(None, bf16=True)
    assert set(working_dtypes(ours.model).values()) == {torch.bfloat16}
    torch.testing.assert_close(weights(ours), weights(expected), rtol=0, atol=0)

    half = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}
    assert engine_of(trained({"fp16": half}).model, "").loss_scale_state()["value"] == 32
    # A resume in the midst of hysteresis lowers the scale at the next overflow.
    for build in seeded, with_lora:
        huge = {"fp16": {"enabled": True, "initial_scale_power": 60}}
        folder = tmp_path / build.__name__
        for steps, start in (1, None), (2, str(folder / "checkpoint-1")):
            trainer = translated(build(), folder, huge, max_steps=steps, save_steps=1)
            with pytest.warns(RuntimeWarning, match="skips this step"):
                trainer.train(start)
            assert engine_of(trainer.model, "").loss_scale_state()["value"] == 2.0 ** (61 - steps)
    fixed = trained({"fp16": half | {"loss_scale": 8}})
    assert engine_of(fixed.model, "").loss_scale_state()["value"] == 8


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"gradient_cliping": 1}, "gradient_cliping .* Did you mean gradient_clipping"),
        ({"zero_optimization": {"offload_param": {"devise": "cpu"}}}, "offload_param.devise"),
        (
            {"zero_optimization": {"zero_quantized_weights": True}},
            "honour zero_optimization.zero_q",
        ),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "no nvme_path"),
        ({"zero_optimization": {"stage": 4}}, "stage is 4"),
        ({"tensor_parallel": {"autotp_size": 2}}, "honour tensor_parallel"),
        ({"gradient_allreduce_op": "sum"}, "honour gradient_allreduce_op"),
        ({"gradient_accumulation_steps": "2"}, "positive whole number"),
        ({"gradient_accumulation_steps": 4}, "contradicts gradient_accumulation_steps=2"),
        ({"gradient_clipping": 2.0}, "contradicts max_grad_norm=0.5"),
        ({"train_batch_size": 5}, "train_batch_size is 5"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both bf16 and fp16"),
        ({"bf16": True}, "bf16 is True"),
        ({"optimizer": {"type": "Lamb"}}, "honour optimizer.type='Lamb'"),
        ({"optimizer": {"params": {}}}, "has no type"),
        ({"optimizer": {"type": "Adam", "params": {"beta": 1}}}, "optimizer.params.beta "),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction"),
        ({"scheduler": {"type": "OneCycle"}}, "honour scheduler.type='OneCycle'"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps"),
        ({"scheduler": {"type": "StepLR", "params": {"step_size": "auto"}}}, "no value for it"),
        ("absent.json", "Cannot read the DeepSpeed config absent.json"),
        ('{"bf16": {},}', "Cannot read the DeepSpeed config"),
    ],
)
def test_a_key_that_is_unknown_or_cannot_be_honoured_is_named(tmp_path, config, words):
    with pytest.raises(overbrim.OverbrimError, match=words):
        translated(seeded(), tmp_path, config).train()


def test_what_is_switched_off_is_accepted_and_contradictions_are_not(tmp_path):
    off = {"amp": {"enabled": "auto"}, "tensor_parallel": {"autotp_size": 1}, "pipeline": {}}
    assert DeepSpeedConfig(off).translate("no") == translation.Translation("DeepSpeed", "no")
    with pytest.raises(overbrim.InvalidInput, match=r"bf16\.enabled is false"):
        translated(seeded(), tmp_path, {"bf16": {"enabled": False}}, bf16=True)
    own = {"optimizers": (adamw(model := seeded()), None)}
    with pytest.raises(overbrim.InvalidInput, match="Both the program and the DeepSpeed config"):
        translated(model, tmp_path, {"optimizer": ADAMW}, given=own)


@pytest.mark.parametrize(
    ("section", "kind", "decay"),
    [
        ({"type": "Adam"}, torch.optim.AdamW, 0),
        ({"type": "adam", "params": {"adam_w_mode": False}}, torch.optim.Adam, 0),
        ({"type": "AdamW", "params": {"torch_adam": True}}, torch.optim.AdamW, 0.01),
        ({"type": "SGD", "params": {"weight_decay": 0.5}}, torch.optim.SGD, 0.5),
    ],
)
def test_optimizers_have_deepspeeds_defaults(section, kind, decay):
    config = DeepSpeedConfig({"optimizer": section})
    optimizer = deepspeed_optim.make_optimizer(config, network().parameters(), {})
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (kind, decay)


# The rates are those that DeepSpeed 0.20.4's own classes gave for the same settings.
@pytest.mark.parametrize(
    ("name", "params", "rates"),
    [
        (
            "WarmupLR",
            {"warmup_min_lr": 0.5, "warmup_num_steps": 4},
            [0.5, 0.5, 1.25, 1.688722, 2.0, 2.0, 2.0, 2.0, 2.0],
        ),
        (
            "WarmupLR",
            {"warmup_max_lr": 1.0, "warmup_num_steps": 1, "warmup_type": "linear"},
            [0.0, 0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0],
        ),
        (
            "WarmupDecayLR",
            {"total_num_steps": 6, "warmup_max_lr": 1.0, "warmup_num_steps": 3},
            [0.0, 0.0, 0.63093, 1.0, 1.0, 0.666667, 0.333333, 0.0, 0.0],
        ),
        (
            "WarmupCosineLR",
            {
                "total_num_steps": 6,
                "warmup_num_steps": 3,
                "warmup_min_ratio": 0.1,
                "cos_min_ratio": 0.2,
            },
            [0.0, 0.2, 1.335674, 2.0, 1.6, 0.8, 0.4, 0.4, 0.4],
        ),
    ],
)
def test_schedulers_give_deepspeeds_rates(name, params, rates):
    config = DeepSpeedConfig({"scheduler": {"type": name, "params": params}})
    optimizer, seen = torch.optim.SGD(network().parameters(), lr=2.0), []
    scheduler = deepspeed_optim.make_scheduler(config, optimizer, None, None, None)
    for _ in rates:
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert seen == pytest.approx(rates, abs=1e-6)


def _plain(limit, shares=None):
    """Two epochs, in steps of two micro-batches of two on every rank."""
    model, steps = network(), 4 // place()[1]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)
    for step, batch in enumerate(DATA.repeat(2, 1).chunk(2 * steps)):
        optimizer.param_groups[0]["lr"] = 1e-2 * (shares(step) if shares else 1)
        model(batch).square().mean().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), limit) > 0.05
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def _with_accumulate(accelerator, model, optimizer, batch, index):
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()


def _counting(accelerator, model, optimizer, batch, index):
    accelerator.backward(model(batch).square().mean())
    if index % 2:
        accelerator.clip_grad_norm_([model[0].bias], 1e-3)  # Only the config's number counts.
        optimizer.step()


def _leaving_all_to_deepspeed(accelerator, model, optimizer, batch, index):
    optimizer.zero_grad()
    accelerator.backward(model(batch).square().mean())
    optimizer.step()


def _dummies(folder, body):
    config = AUTO | {"gradient_accumulation_steps": 2, "gradient_clipping": 0.05}
    params = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "warmup_type": "linear"}
    config["scheduler"] = {"type": "WarmupLR", "params": params}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-4}}
    config["optimizer"]["params"]["weight_decay"] = "auto"
    for epoch in range(2):  # The second is a new process's, which resumes.
        accelerator = accelerator_for(True, deepspeed_plugin=accelerate.DeepSpeedPlugin(config))
        assert "optimizer" in accelerator.state.deepspeed_plugin.deepspeed_config
        optimizer = DummyOptim((model := network()).parameters(), lr=1e-2, weight_decay=0.1)
        model, optimizer, loader, scheduler = accelerator.prepare(
            model, optimizer, DataLoader(DATA, 2), DummyScheduler(optimizer, warmup_num_steps=2)
        )
        if epoch:
            accelerator.load_state(folder)
        for index, batch in enumerate(loader):
            body(accelerator, model, optimizer, batch, index)
            scheduler.step()
        accelerator.save_state(folder)
        barrier()
    expected = _plain(0.05, lambda step: min(max(step - 1, 0) / 2, 1))
    assert_same({key: value.cpu() for key, value in model.state_dict().items()}, expected)


@pytest.mark.parametrize("body", [_with_accumulate, _counting, _leaving_all_to_deepspeed])
@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_a_loop_for_deepspeed_accumulates_clips_and_schedules(ranks, tmp_path, count, body):
    on_ranks(ranks, count, launched, _dummies, tmp_path, body)


@pytest.mark.parametrize(("own", "limit"), [(None, 1.0), (2.0, 2.0)])
def test_auto_clips_as_the_loop_does_or_else_at_1(own, limit):
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE="3")
    accelerator, start = accelerator_for(True), network()
    assert "ACCELERATE_USE_DEEPSPEED" not in os.environ
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
    accelerator.backward(100 * model(DATA.to(accelerator.device)).sum())
    if own:
        assert accelerator.clip_grad_norm_(model.parameters(), own) > 100
    optimizer.step()
    moves = [model.state_dict()[key].cpu() - value for key, value in start.state_dict().items()]
    assert nn.utils.get_total_norm(moves) == pytest.approx(limit, rel=1e-5)


@pytest.mark.parametrize("steps_at_the_end", [False, True])
def test_a_loop_that_counts_may_have_batches_left_over(steps_at_the_end):
    def train(model, optimizer, loader, backward):
        for _ in range(2):
            for index, batch in enumerate(loader):
                backward(model(batch).square().mean())
                if index % 2 or (steps_at_the_end and index == 2):
                    optimizer.step()
                    optimizer.zero_grad()
        return {key: value.cpu() for key, value in model.state_dict().items()}

    loader, model = DataLoader(DATA[:6], 2), network()
    expected = train(model, adamw(model), loader, lambda loss: (loss / 2).backward())
    plugin = accelerate.DeepSpeedPlugin(gradient_accumulation_steps=2, gradient_clipping=0.0)
    accelerator, model = accelerator_for(True, deepspeed_plugin=plugin), network()
    prepared = accelerator.prepare(model, adamw(model), loader)
    assert_same(train(*prepared, accelerator.backward), expected)
    assert accelerator.deepspeed_config["train_batch_size"] == 4


def test_a_loop_that_deepspeed_would_run_differently_is_refused():
    def prepared(config, make):
        plugin = accelerate.DeepSpeedPlugin(AUTO | config)
        accelerator = accelerator_for(True, deepspeed_plugin=plugin)
        return accelerator, accelerator.prepare(model := network(), make(model))[0]

    accelerator, model = prepared({}, adamw)
    accelerator.backward(model(DATA.to(accelerator.device)).sum())
    with pytest.raises(overbrim.InvalidInput, match=r"has not called optimizer\.step"):
        accelerator.backward(model(DATA.to(accelerator.device)).sum())
    with pytest.raises(overbrim.InvalidInput, match="Both the program and"):
        prepared({"optimizer": ADAMW}, adamw)
    with pytest.raises(overbrim.InvalidInput, match="needs an optimizer section"):
        prepared({}, lambda model: DummyOptim(model.parameters()))
    accelerator = accelerator_for(True, deepspeed_plugin=accelerate.DeepSpeedPlugin(AUTO))
    accelerator.state.deepspeed_plugin.deepspeed_config["bf16"]["enabled"] = True
    with pytest.raises(overbrim.InvalidInput, match="changed after the Accelerator was made"):
        accelerator.prepare(network())
    with pytest.raises(overbrim.Unsupported, match="several DeepSpeed plugins"):
        accelerator_for(True, deepspeed_plugins=dict.fromkeys("ab", accelerate.DeepSpeedPlugin()))


def _fsdp_trainer(folder):
    stock = hf.Trainer(seeded(), arguments(folder, save_strategy="no"), train_dataset=records(20))
    stock.train()
    config = {"fsdp_version": 2, "cpu_ram_efficient_loading": True, "offload_params": True}
    with mock.patch.dict(os.environ):
        settings = arguments(
            folder, fsdp="full_shard offload", fsdp_config=config, save_strategy="no"
        )
        (ours := Trainer(seeded(), settings, train_dataset=records(20))).train()
    assert_same(weights(ours), weights(stock))


@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_the_trainer_takes_an_fsdp_config(ranks, tmp_path, count):
    on_ranks(ranks, count, launched, _fsdp_trainer, tmp_path)


def test_an_fsdp_plugin_gives_its_precision_and_ignored_modules(capsys):
    model, policy = network(), {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    policy["output_dtype"] = torch.bfloat16  # Accelerate 1.11 wants all three.
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, mixed_precision_policy=policy, ignored_modules=[model[2]]
    )
    accelerator = accelerator_for(True, fsdp_plugin=plugin)
    accelerator.prepare(model, adamw(model))
    assert accelerator.mixed_precision == "bf16"
    # With a version, TRL would send a sampler only the weights that it finds in FSDP's wrappers.
    assert accelerator.state.fsdp_plugin.fsdp_version is None and plugin.fsdp_version == 2
    assert torch.bfloat16 in engine_of(model, "").compute_dtypes()
    assert len(engine_of(model, "").local_params()) == 2
    assert "FSDP config: bf16, gradients fp32, ignore 2 parameters;" in capsys.readouterr().err
    for fields, words in [({"fsdp_ofload": 1}, "know fsdp_ofload"), ({"xla": True}, "honour xla")]:
        with pytest.raises(overbrim.OverbrimError, match=words):
            fsdp.translate(fields)


def other_value(field):
    """Return a value of a dataclass's field that is not its default."""
    return not field.default if isinstance(field.default, bool) else {0: 1}.get(field.default, 50)


def test_every_option_that_tunes_ddp_is_taken(tmp_path):
    fields = {field.name: field for field in dataclasses.fields(DistributedDataParallelKwargs)}
    tuning = {name: other_value(f) for name, f in fields.items() if not name.startswith("comm_")}
    accelerator = accelerator_for(True, kwargs_handlers=[DistributedDataParallelKwargs(**tuning)])
    assert accelerator.ddp_handler.bucket_cap_mb == 50
    hook = DistributedDataParallelKwargs(comm_hook=accelerate.DDPCommunicationHookType.FP16)
    with pytest.raises(overbrim.Unsupported, match="comm_hook"):
        accelerator_for(True, kwargs_handlers=[hook])

    names = [f.name for f in dataclasses.fields(hf.TrainingArguments) if f.name.startswith("ddp_")]
    options = dict.fromkeys(set(names) - {"ddp_backend"}, True) | {"ddp_timeout": 77}
    trainers = [
        translated(seeded(), tmp_path, None, own=None, max_steps=2, **each)
        for each in (options, {})
    ]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*map(weights, trainers), rtol=0, atol=0)


def _late_rank(folder, kind):
    if kind == "trainer":
        trainer = translated(seeded(), folder, None, own=None, ddp_timeout=2)
        start = trainer.train
    else:
        handler = InitProcessGroupKwargs(timeout=timedelta(seconds=2))
        accelerator = accelerator_for(True, kwargs_handlers=[handler], overbrim_config=None)
        model = network()

        def start():
            accelerator.prepare(model, adamw(model))

    if place()[0] == 0:
        with pytest.raises(overbrim.RankFailure, match="after 2 s"):
            start()
    barrier()


@pytest.mark.parametrize("kind", ["trainer", "accelerator"])
def test_the_stock_timeouts_rule_the_wait_for_a_rank(ranks, tmp_path, kind):
    on_ranks(ranks, 2, launched, _late_rank, tmp_path, kind)


def test_every_option_of_the_stock_scaler_is_followed():
    options = {
        "init_scale": 8.0,
        "growth_factor": 4.0,
        "backoff_factor": 0.25,
        "growth_interval": 5,
    }
    assert {field.name for field in dataclasses.fields(GradScalerKwargs)} == {*options, "enabled"}
    for given, expected in [
        (options, ScaleSchedule(**options, min_scale=0.0)),
        ({"enabled": False}, ScaleSchedule(init_scale=1.0, dynamic=False)),
    ]:
        handlers = [GradScalerKwargs(**given)]
        accelerator = accelerator_for(True, mixed_precision="fp16", kwargs_handlers=handlers)
        accelerator.prepare(model := network(), adamw(model))
        assert engine_of(model, "").scale.schedule == expected


def test_deepspeeds_launcher_becomes_torchrun(tmp_path):
    def translate(*options):
        words, variables = deepspeed_launcher.translate([*map(str, options), "a.py", "--num", "1"])
        assert words[-4:] == ["--", "a.py", "--num", "1"]
        return " ".join(words), variables.get("CUDA_VISIBLE_DEVICES")

    assert translate("--num_gpus=4", "--master_port", 7)[0].startswith(
        "--nproc-per-node=4 --nnodes=1 --node-rank=0 --master-addr=127.0.0.1 --master-port=7"
    )
    assert translate("--hostfile=", "--num_gpu", 2, "--save_pid") == translate("--num_gpus", 2)
    assert translate("--include", "localhost:1,3") == (translate("--num_gpus", 2)[0], "1,3")
    (file := tmp_path / "hosts").write_text(f"# ours\r\n{socket.gethostname()} slots=3\r\n")
    assert translate("-H", file, "-e", "localhost:1") == translate("-i", "localhost:0,2")
    file.write_text("first slots=8\nsecond slots=8\n")
    two = translate("-H", file, "--no_ssh", "--node_rank", 1, "--master_addr", "first")[0]
    assert two.startswith("--nproc-per-node=8 --nnodes=2 --node-rank=1 --master-addr=first")
    for options in (("-H", file), ("--include", "first:0"), ("-H", tmp_path / "absent")):
        with pytest.raises(overbrim.InvalidInput, match=r"each machine|Cannot read"):
            translate(*options)
