"""Shapes, a traced step and the meta run put the same cost on a block."""

from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import overbrim
from overbrim.engine import estimator_for
from overbrim.engine.placement import replanner
from overbrim.forecast.predict import plan_for_gpu
from overbrim.planner.profile.costs import CostModel
from overbrim.planner.profile.widths import saved_bytes_per_row
from overbrim.planner.rates import Rates
from overbrim.platform.gpu_models import H100
from tests.support import models
from tests.support.metered import on_cpu, small_gpu
from tests.support.training import adamw

LARGE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LARGE |= {"intermediate_size": 14336, "num_hidden_layers": 2, "vocab_size": 256, "use_cache": False}


def estimated(model, rows, length, itemsize, costs):
    estimator = estimator_for(model, itemsize)
    return estimator.timed(estimator.for_rows(rows, labelled=True), costs, rows, length)


@pytest.mark.parametrize(
    ("kind", "shape", "changes", "settings"),
    [
        ("llama", (4, 2048), {}, {"compile": False}),
        ("llama", (4, 2048), {}, {"compile": True, "fp8": True}),
        ("llama", (1, 32768), {}, {"compile": False, "activations": "keep"}),
        ("mixtral", (4, 2048), {"num_experts_per_tok": 1}, {"compile": False}),
        ("mixtral", (4, 2048), {"num_experts_per_tok": 4}, {"compile": False}),
    ],
)
def test_shapes_give_a_block_the_cost_that_a_meta_run_does(kind, shape, changes, settings):
    with torch.device("meta"):
        config = hf.AutoConfig.for_model(kind, **LARGE, **changes)
        model = hf.AutoModelForCausalLM.from_config(config)
    ids, seen = torch.zeros(shape, dtype=torch.long), []
    plan_for_gpu(
        H100,
        model,
        adamw(model),
        overbrim.Config(**settings),
        example_inputs={"input_ids": ids, "labels": ids},
        ranks=1,
        micro_batches=1,
        observe=lambda request, profile: seen.append(profile.blocks[1]),
    )
    costs = CostModel(Rates(), settings["compile"], settings.get("fp8", False))
    block = estimated(model, ids.numel(), shape[1], 2, costs).blocks[1]
    assert block.forward_seconds == pytest.approx(seen[0].forward_seconds, rel=0.1)
    assert settings["compile"] or 0.8 < block.saved_bytes / seen[0].saved_bytes < 1.5


@on_cpu
@pytest.mark.parametrize("sequence", [None, 4], ids=["whole rows", "packed"])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_traced_step_has_the_times_of_the_shapes(name, sequence):
    model, ids = models.MODELS[name].build(), torch.ones(2, 32, dtype=torch.long)
    packing = {"position_ids": torch.arange(32)[None] % sequence} if sequence else {}
    rates = Rates(launch_seconds=0, device_bytes_per_second=1e15)  # Or sizes would not matter.
    expected = estimated(model, 64, sequence or 32, 4, CostModel(rates))
    with (
        small_gpu(1 << 24) as allocator,
        mock.patch("overbrim.engine.preparation.initial_plan.rates_for", return_value=rates),
        mock.patch.object(replanner, "best_effort_step", wraps=replanner.best_effort_step) as spy,
    ):
        _, optimizer = overbrim.prepare(model, adamw(model), overbrim.Config(precision="fp32"))
        with allocator:
            model(input_ids=ids, labels=ids, use_cache=False, **packing).loss.backward()
        optimizer.step()
    times = [
        [profile.forward_seconds, *(block.forward_seconds for block in profile.blocks)]
        for profile in (spy.call_args.args[1], expected)
    ]
    assert times[0] == pytest.approx(times[1], rel=1e-6, abs=0)


class Routed(nn.Module):
    def __init__(self, stacked):
        super().__init__()
        self.top_k, self.mixer = 2, nn.Conv1d(4, 4, 3)
        if stacked:
            self.experts = nn.ParameterList([torch.empty(8, 32, 4)])
        else:
            self.experts = nn.ModuleList(nn.Linear(4, 32) for _ in range(8))


@pytest.mark.parametrize("stacked", [False, True])
def test_a_token_saves_activations_in_the_experts_that_it_is_routed_to(stacked):
    assert saved_bytes_per_row(Routed(stacked), itemsize=2) == 2 * (4 + 2 * 32) * 2
