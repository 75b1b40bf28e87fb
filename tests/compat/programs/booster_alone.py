"""Names around the Booster that need one rank only."""

import contextlib
import dataclasses
import math
import re
from pathlib import Path

import colossalai
import pytest
import torch
from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import (
    GeminiPlugin,
    HybridParallelPlugin,
    LowLevelZeroPlugin,
    Plugin,
    TorchDDPPlugin,
    TorchFSDPPlugin,
)
from colossalai.booster.plugin.dp_plugin_base import DPPluginBase
from colossalai.lazy import LazyInitContext, LazyTensor
from colossalai.nn import CheckpointModule, HybridAdam
from colossalai.nn.lr_scheduler import CosineAnnealingWarmupLR, LinearWarmupLR
from colossalai.pipeline.schedule.v_schedule import PipelineGraph
from colossalai.quantization import BnbQuantizationConfig
from colossalai.shardformer import ShardConfig
from colossalai.shardformer.policies.base_policy import Policy
from colossalai.testing import check_state_dict_equal, clear_cache_before_run
from colossalai.utils import colo_device_memory_capacity, colo_set_process_memory_fraction
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from overbrim import DoesNotFit, InvalidInput, Unsupported
from overbrim.compat.options import HINTS
from overbrim.ops.lazy_logits import LazyLogits
from tests.compat.applications import llama, lora
from tests.compat.programs.booster_files import EXACT, folder, trained
from tests.compat.programs.booster_names import boosted
from tests.compat.programs.common import Net, batch, loss_of
from tests.lazy import architectures
from tests.support.metered import small_gpu
from tests.support.small_sizes import fusing_small_losses


def check_tensor_and_pipeline_parallelism_raise_when_used():
    class OwnPolicy(Policy):
        def __init__(self):
            self.ready = True

    @dataclasses.dataclass
    class Settings:
        config: ShardConfig | None = None

    for use in (
        *(ShardConfig, OwnPolicy, lambda: PipelineGraph.get_v_schedule),
        lambda: colossalai.pipeline.PipelineStageManager(Settings()),
        lambda: HybridParallelPlugin(2, 1),
        lambda: HybridParallelPlugin(1, 2),
        lambda: HybridParallelPlugin(1, 1, sp_size=2, enable_sequence_parallelism=True),
        lambda: GeminiPlugin(tp_size=2),
        lambda: Booster().execute_pipeline(iter(()), None, None),
    ):
        with pytest.raises(Unsupported, match="tensor or pipeline parallelism"):
            use()


def check_hints_are_accepted_and_listed():
    page = (Path(__file__).parents[3] / "docs/colossalai.md").read_text()
    assert not [name for name in HINTS if f"`{name}`" not in page]
    hints = dict.fromkeys(HINTS, True)
    for kind in (GeminiPlugin, LowLevelZeroPlugin, TorchDDPPlugin, TorchFSDPPlugin):
        assert isinstance(kind(**hints), DPPluginBase)
    assert isinstance(HybridParallelPlugin(1, 1, **hints), Plugin)


def check_what_cannot_be_honoured_raises():
    def adapt(**options):
        bits = BnbQuantizationConfig(**options)
        return Booster().enable_lora(llama.build(), None, lora.lora_config(), bits)

    booster, model, optimizer = boosted(TorchDDPPlugin())
    for use, message in (
        (lambda: LowLevelZeroPlugin(master_weights=False), "master_weights=False"),
        (lambda: LowLevelZeroPlugin(communication_dtype=torch.bfloat16), "not in torch.bfloat16"),
        (lambda: LowLevelZeroPlugin(stage=3), "stage is 1 or 2"),
        (lambda: TorchDDPPlugin(max_norm=1), "no option 'max_norm'"),
        (lambda: GeminiPlugin(fp8_communication=True), "fp8_communication=True"),
        (lambda: GeminiPlugin(precision="fp32"), "'fp16' or 'bf16'"),
        (lambda: Booster(mixed_precision="fp16_apex"), "'fp16' or 'bf16'"),
        (lambda: Booster(mixed_precision="bf16", plugin=GeminiPlugin()), "contradicts"),
        (lambda: Booster(plugin=GeminiPlugin), "an object such as"),
        (lambda: boosted(LowLevelZeroPlugin(extra_dp_size=2)), "must divide"),
        (lambda: booster.boost(model, HybridAdam(model.parameters())), "boosted already"),
        (lambda: booster.backward(torch.ones(()), optimizer.unwrap()), "what booster.boost"),
        (lambda: booster.save_model(nn.Linear(1, 1), "unused"), "what booster.boost"),
        (lambda: booster.save_lora_as_pretrained(model, "unused"), "no adapters"),
        (lambda: booster.enable_lora(model, None, lora.lora_config()), "before boost"),
        (lambda: adapt(load_in_4bit=True, bnb_4bit_quant_type="fp4"), "Choose 'nf4'"),
        (lambda: adapt(load_in_8bit=True, skip_modules=["mlp"]), "skip_modules names"),
        (lambda: boosted(GeminiPlugin(use_fp8=True)), "fp8"),  # Its layers are too small.
        (adapt, "Set one of"),
    ):
        with pytest.raises((InvalidInput, Unsupported), match=re.escape(message)):
            use()
    with pytest.warns(UserWarning, match="default was fp4"):
        adapt(load_in_4bit=True)


def check_plugins_get_the_fused_loss_and_sums_on_the_device():
    tokens = llama.dataset(1)[:2].to(get_accelerator().get_current_device())
    for plugin in (
        GeminiPlugin(precision="bf16", offload_optim_frac=1),
        LowLevelZeroPlugin(2, "bf16", cpu_offload=True),
    ):
        with (
            contextlib.nullcontext() if tokens.is_cuda else small_gpu(2**24),
            fusing_small_losses(),
        ):
            booster, model, optimizer = boosted(plugin, llama.build)
            for micro_batch in range(1, 9):
                expected, output = model(tokens).logits.detach(), model(tokens, labels=tokens)
                booster.backward(output.loss, optimizer)
                assert isinstance(output.logits, LazyLogits) and output.logits.values_ is None
                assert_close(output.logits, expected)  # Gemini's weights now read as gradients.
                if micro_batch % 4 == 0:
                    optimizer.step()
            assert model.engine.grad_reducer.sums_on_device


def rates(make, steps):
    scheduler, found = make(optimizer := torch.optim.SGD([torch.ones(1)], 2.0)), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def check_the_schedules():
    for warmup in (0, 3):
        cosine = rates(
            lambda o, w=warmup: torch.optim.lr_scheduler.CosineAnnealingLR(o, 10 - w, 0.2),
            11 - warmup,
        )
        found = rates(lambda o, w=warmup: CosineAnnealingWarmupLR(o, 10, w, eta_min=0.2), 11)
        assert found == pytest.approx([2 * (t + 1) / warmup for t in range(warmup)] + cosine)
    assert rates(lambda o: LinearWarmupLR(o, 7, 3), 8) == [0.5, 1, 1.5, 2, 1.5, 1, 0.5, 0]
    assert rates(lambda o: LinearWarmupLR(o, 3, 3), 3) == [0.5, 1, 1.5]


def check_colossalais_adam_keeps_its_decoupled_decay():
    """Its groups have no ``decoupled_weight_decay``, and its steps are ints."""
    booster, _, optimizer = trained(LowLevelZeroPlugin(precision="fp32"))
    state = optimizer.state_dict()
    group = {"lr": 0.5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    state["param_groups"] = [group | {"params": state["param_groups"][0]["params"]}]
    for each in state["state"].values():
        each["step"] = 7
    (path := folder("adam")).parent.mkdir(exist_ok=True)
    torch.save(state, path)
    for load in (
        lambda: booster.load_optimizer(optimizer, path),
        lambda: optimizer.load_state_dict(state),
    ):
        load()
        now = optimizer.state_dict()
        assert now["param_groups"][0]["decoupled_weight_decay"] and now["state"][0]["step"] == 7
        assert now["param_groups"][0].items() >= group.items()
    state["param_groups"][0]["bias_correction"] = False
    with pytest.raises(Unsupported, match="bias_correction"):
        optimizer.load_state_dict(state)


class SignMomentum(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["step"] = state.get("step", 0) + 1
            state["sum"] = state.get("sum", 0) + param.grad
            param -= self.param_groups[0]["lr"] * state["sum"].sign() / state["step"]


def check_other_optimizers_and_unfrozen_weights_resume():
    def start(make):
        torch.manual_seed(0)
        booster, model = Booster(plugin=GeminiPlugin(precision="bf16")), Net()
        model.head.bias.requires_grad_(False)
        return booster, *booster.boost(model, make(model.parameters()))[:2]

    def train(booster, model, optimizer, step):
        model.module.head.bias.requires_grad_(True)
        booster.backward(loss_of(model(batch(step))), optimizer)
        optimizer.step()
        return model.state_dict(only_rank_0=False)

    for make, shard in ((SignMomentum, True), (SignMomentum, False), (torch.optim.Adafactor, True)):
        booster, model, optimizer = first = start(make)
        train(*first, 0)
        booster.save_model(model, (at := folder(f"{make.__name__}-{shard}")) / "model")
        booster.save_optimizer(optimizer, at / "optimizer", shard=shard)
        booster, model, optimizer = second = start(make)
        booster.load_optimizer(optimizer, at / "optimizer")  # A frozen weight has no master.
        booster.load_model(model, at / "model")
        assert_close(train(*second, 1), train(*first, 1), **EXACT)


def check_models_that_transformers_converts_on_disk():
    for name in ("MixtralForCausalLM", "ViTForImageClassification"):
        booster, model, _ = boosted(TorchDDPPlugin(), lambda name=name: architectures.build(name))
        booster.save_model(model, folder(name), shard=True, use_safetensors=True)
        loaded = type(model.unwrap()).from_pretrained(folder(name))
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    (other := architectures.build(name)).save_pretrained(folder("renamed"))
    booster.load_model(model, folder("renamed"))
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


class WithArgument(LlamaForCausalLM):
    def __init__(self, config, argument):
        super().__init__(config)
        self.argument = argument


def check_from_pretrained_is_lazy_inside_the_context():
    (plain := llama.build()).save_pretrained(at := folder("pretrained"))
    options = {"torch_dtype": torch.bfloat16, "low_cpu_mem_usage": True, "trust_remote_code": True}
    with LazyInitContext(default_device=get_accelerator().get_current_device()):
        model = AutoModelForCausalLM.from_pretrained(at, **options, attn_implementation="eager")
        shallow = type(plain).from_pretrained(at, num_hidden_layers=1)
        _, info = type(plain).from_pretrained(at, output_loading_info=True)
        with pytest.warns(UserWarning, match="loaded whole"):
            assert WithArgument.from_pretrained(at, "positional").argument == "positional"
    assert all(isinstance(p, LazyTensor) for p in (*model.parameters(), *shallow.parameters()))
    assert len(shallow.model.layers) == 1 and not info["missing_keys"]
    assert model.config._attn_implementation == "eager" and not model.training
    state, expected = LazyInitContext.materialize(model).state_dict(), plain.bfloat16().state_dict()
    assert_close(state, expected, rtol=0, atol=0, check_device=False)
    assert not isinstance(type(plain).from_pretrained(at).lm_head.weight, LazyTensor)


def check_a_checkpoint_module_recomputes_in_training():
    class Block(CheckpointModule):
        def _forward(self, x, *, power):
            calls.append(power)
            return x.sin() ** power

    for checkpoint, training, expected in ((True, True, 2), (True, False, 1), (False, True, 1)):
        calls, x = [], torch.ones((), requires_grad=True)
        Block(checkpoint).train(training)(x, power=2).backward()
        assert len(calls) == expected and x.grad.item() == pytest.approx(math.sin(2))


@clear_cache_before_run()
def check_the_accelerator_and_its_memory():
    accelerator = get_accelerator()
    device = accelerator.get_current_device()
    assert accelerator.name == device.type and accelerator.is_available()
    accelerator.manual_seed(3)
    first = torch.rand(4, device=device)
    accelerator.manual_seed(3)
    accelerator.synchronize()
    assert torch.equal(first, torch.rand(4, device=device))
    assert 0 < accelerator.memory_allocated() <= accelerator.max_memory_allocated()

    capacity = colo_device_memory_capacity(device)
    colo_set_process_memory_fraction(2**20 / capacity)
    try:
        assert colo_device_memory_capacity(device) == pytest.approx(2**20, abs=1)
        with pytest.raises(DoesNotFit):
            boosted(TorchDDPPlugin(), lambda: nn.Linear(1024, 1024))
    finally:
        colo_set_process_memory_fraction(1)


def check_state_dicts_are_compared():
    state = {"a": [torch.ones(2), {"lr": 1}]}
    check_state_dict_equal(state, {"a": [torch.ones(2) + 1e-4, {"lr": 1}]})
    for other in ({"a": [torch.zeros(2), {"lr": 1}]}, {"a": [torch.ones(2), {"lr": 2}]}, {}):
        with pytest.raises(AssertionError, match="state_dict"):
            check_state_dict_equal(state, other)
