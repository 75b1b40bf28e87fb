"""What needs one process only. It runs under ``overbrim compat pytest``."""

import copy
import importlib
import re
import socket
from pathlib import Path

import colossalai
import pytest
import torch
import torch.distributed as dist
from colossalai.booster.plugin import GeminiPlugin
from colossalai.engine.ophooks import BaseOpHook, register_ophooks_recursively
from colossalai.gemini.chunk import search_chunk_configuration
from colossalai.lazy.lazy_init import LazyInitContext, LazyTensor, _MyTensor
from colossalai.nn.optimizer import CPUAdam, FusedAdam, HybridAdam
from colossalai.nn.parallel import ColoDDP
from colossalai.testing import parameterize, rerun_if_address_is_in_use, rerun_on_exception
from colossalai.utils import free_port, get_current_device
from colossalai.utils.model.colo_init_context import ColoInitContext
from colossalai.zero.sharded_param import ShardedParamV2
from torch import nn
from torch.testing import assert_close

from overbrim import Unsupported
from overbrim.compat.names import MODULES
from tests.compat.programs import (
    applications,
    booster_alone,
    booster_files,
    common,
    gemini,
    later_names,
)


def test_every_name_imports_and_is_documented():
    page = (Path(__file__).parents[3] / "docs/colossalai.md").read_text()
    for module, names in MODULES.items():
        for name in names:
            assert getattr(importlib.import_module(module), name) is not None
            assert re.search(rf"\b{name}\b", page), name
    assert colossalai.zero.init_ctx.ZeroInitContext.__name__ == "ZeroInitContext"


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("inference.core.engine", "InferenceEngine", "save_model"),
        ("nn", "Linear", "torch.nn"),
        ("nn.lr_scheduler", "OneCycleLR", "torch.optim.lr_scheduler"),
        ("nn.optimizer", "Lamb", "torch.optim"),
        ("booster.plugin", "MoeHybridParallelPlugin", "GeminiPlugin"),
        ("cluster", "DistCordinator", "Did you mean DistCoordinator"),
        ("legacy", "initialize", "booster.boost"),
        ("utils", "_cast_float", "booster.boost"),
        ("tensor.sharding_spec", "ShardingSpec", "torch.distributed"),  # not d_tensor's
    ],
)
def test_other_names_import_and_say_what_to_use_instead(module, name, advice):
    exec(f"from colossalai.{module} import {name}", names := {})
    with pytest.raises(Unsupported, match=f"{name} is outside the ColossalAI interface.*{advice}"):
        names[name]()


def test_what_cannot_be_honoured_raises():
    with pytest.raises(RuntimeError, match="tp_size=2"):
        GeminiPlugin(tp_size=2)
    with pytest.raises(RuntimeError, match="bias_correction"):
        HybridAdam(nn.Linear(1, 1).parameters(), bias_correction=False)
    with pytest.raises(RuntimeError, match="tensor parallelism"):
        colossalai.launch({"parallel": {"tensor": {"size": 2}}}, 0, 1, "localhost", free_port())


def test_the_current_device_is_a_device_and_an_index():
    device = colossalai.utils.cuda.get_current_device()
    assert isinstance(device, torch.device) and get_current_device() == device
    assert torch.ones(1, device=get_current_device()).to(get_current_device()).device == device
    assert torch.device(f"cuda:{get_current_device()}") == torch.device("cuda", device.index or 0)


def test_testing_helpers():
    calls = []
    parameterize("a", [1, 2])(parameterize("b", "xy")(lambda a, b: calls.append((a, b))))()
    assert calls == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]

    @rerun_on_exception(KeyError, pattern=".*again", max_try=3)
    def fail(message):
        calls.append(message)
        raise KeyError(message)

    for message, count in (("try again", 3), ("stop", 1)):
        with pytest.raises(KeyError):
            fail(message)
        assert calls.count(message) == count


def test_one_rank_launches_on_a_free_port_and_trains():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [free_port(), taken.getsockname()[1]]
        rerun_if_address_is_in_use()(lambda: colossalai.launch(0, 1, "localhost", ports.pop()))()
    assert not ports and dist.get_world_size() == 1
    for policy in ("cuda", "cpu", "auto", "const"):
        gemini.follow_plain_training(gemini.zero_ddp(gemini.built(), policy, chunk_size=300))
    gemini.check_a_parameter_reads_as_its_gradient_until_the_step()


@pytest.mark.parametrize(
    "check",
    [
        *(
            f
            for m in (applications, booster_alone, later_names)
            for n, f in vars(m).items()
            if n.startswith("check_") and f.__module__ == m.__name__
        ),
        booster_files.check_a_run_of_colossalai_moves_over_midway,
    ],
    ids=lambda check: check.__name__,
)
def test_booster_on_that_one_rank(check):
    check()


def test_chunk_search():
    def search(sizes, *args, ignore=0, **kwargs):
        model = nn.ParameterList(torch.empty(size) for size in sizes)
        ColoDDP.set_params_to_ignore(list(model)[:ignore])
        config, wasted = search_chunk_configuration(model, 20 / 2**20, *args, **kwargs)
        return config[1]["chunk_size"], config[1]["keep_gathered"], wasted

    assert search([100, 3, 4], 1, ignore=1) == (7, True, 0)
    assert search([6, 6, 5, 7], 1, 0) == (12, False, 0)  # 24 wastes nothing either.
    assert search([6, 6, 5, 7], 4, 0) == (27, False, 3)
    assert search([6, 6, 5, 7], 1, 13 / 2**20) == (24, False, 0)
    assert search([4] * 20 + [400], 1, 0) == (4, False, 0)
    assert search([4] * 20 + [400], 1, 0, filter_exlarge_params=False) == (400, False, 320)


@pytest.mark.parametrize("kind", [HybridAdam, CPUAdam, FusedAdam])
def test_the_adams(kind):
    for options, plain in (({}, torch.optim.AdamW), ({"adamw_mode": False}, torch.optim.Adam)):
        ours, theirs = (nn.Parameter(torch.ones(3)) for _ in range(2))
        ours.grad = theirs.grad = torch.tensor([-0.2, 0.0, 1.0])
        kind([ours], weight_decay=0.5, **options).step()
        plain([theirs], weight_decay=0.5).step()
        assert torch.equal(ours, theirs)


def test_colo_init_context_keeps_values_and_ties():
    torch.manual_seed(0)
    reference = nn.Sequential(common.Net(), nn.BatchNorm1d(3), common.Stock())
    torch.manual_seed(0)
    with ColoInitContext(get_current_device(), torch.float16):
        model = nn.Sequential(common.Net(), nn.BatchNorm1d(3), common.Stock())
    reference.to(get_current_device(), torch.float16)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert model[0].head.weight is model[0].blocks[0].linear.weight


@pytest.mark.parametrize("name", common.DOZEN)
def test_lazy_models_equal_the_eager_reference(name):
    _MyTensor._pre_op_fn = LazyTensor._pre_op_fn = lambda *args: common.seed_all(42)
    with LazyInitContext(tensor_cls=_MyTensor, default_device="cuda"):
        reference = common.build(name)
    context = LazyInitContext(default_device="cuda")
    with context:
        model = common.build(name)
        twin = copy.deepcopy(model)
    assert not any(isinstance(param, LazyTensor) for param in reference.parameters())

    inputs = {"input_ids": torch.arange(3, 11, device=get_current_device()).view(2, 4)}
    if name.startswith(("ViT", "ResNet")):
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16, device=get_current_device())}
    elif "Generation" in name:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    for each in (model, twin):
        assert all(isinstance(t, LazyTensor) for t in (*each.parameters(), *each.buffers()))
        assert context.materialize(each) is each
        assert list(each.state_dict()) == list(reference.state_dict())
        assert_close(each.state_dict(), reference.state_dict(), rtol=0, atol=0)
        for ours, theirs in zip(each.parameters(), reference.parameters(), strict=True):
            assert type(ours) is nn.Parameter and ours.requires_grad == theirs.requires_grad
        assert torch.equal(each.eval()(**inputs)[0], reference.eval()(**inputs)[0])


def test_op_hooks_reach_every_owner_of_parameters():
    events, model = [], nn.Sequential(common.Block(3), nn.ReLU())
    names = {module: name for name, module in model.named_modules()}

    class EventLog(BaseOpHook):
        def pre_fwd_exec(self, module, *args):
            events.append(f"{names[module]}(")

        def post_fwd_exec(self, module, *args):
            events.append(")")

        def pre_bwd_exec(self, module, input, output):
            events.append(f"{names[module]}[")

        def post_bwd_exec(self, module, input):
            events.append("]")

    register_ophooks_recursively(model, [EventLog()])
    model(torch.ones(2, 3)).sum().backward()
    assert "".join(events) == "0(0.norm()0.linear())0[0.linear[]0.norm[]]"


def test_memory_usage_counts_each_tensor_once():
    param = nn.Parameter(torch.ones(2, 3))
    state = ShardedParamV2(param)
    assert param.col_attr is state and state.get_memory_usage() == (0, 24)
    state.fp32_grad = param.grad = torch.ones(2, 3)
    state.remove_torch_payload()
    assert param.numel() == 1 and state.get_memory_usage() == (0, 24 + 24 + 4)
