"""GPT-2 with Booster. As a script, it resumes from what the checks saved."""

import sys

import colossalai
import pytest
import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin
from colossalai.lazy import LazyInitContext
from colossalai.nn.optimizer import HybridAdam
from colossalai.utils import get_current_device
from torch.testing import assert_close

from tests.compat.programs.common import MixedPrecision
from tests.lazy import architectures

SETTINGS = {
    "fp16": {"offload_optim_frac": 1.0, "offload_param_frac": 1.0, "initial_scale": 32},
    "bf16": {"placement_policy": "auto"},
}


def gpt2(seed):
    torch.manual_seed(seed)
    return architectures.build("GPT2LMHeadModel", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)


def run(model, step, rank):
    tokens = (torch.arange(12).view(2, 6) * (rank + 1) + step % 2).to(get_current_device())
    return model(input_ids=tokens, labels=tokens).loss


def boosted(precision, seed):
    with LazyInitContext():
        model = gpt2(seed)
    search = {"min_chunk_size_m": 0, "search_range_m": 0.001, "hidden_dim": 16}
    plugin = GeminiPlugin(precision=precision, max_norm=1.0, **search, **SETTINGS[precision])
    booster, optimizer = Booster(plugin=plugin), HybridAdam(model.parameters(), 1e-2, eps=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    model, optimizer, _, _, scheduler = booster.boost(model, optimizer, lr_scheduler=scheduler)

    def train(steps):
        losses = []
        for step in steps:
            losses.append(run(model, step, dist.get_rank()))
            booster.backward(losses[-1], optimizer)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return losses

    return booster, model, optimizer, scheduler, train


def check_gpt2_trains_and_saves():
    for precision, dtype, scale in (("fp16", torch.float16, 32), ("bf16", torch.bfloat16, 1)):
        booster, model, optimizer, scheduler, train = boosted(precision, seed=0)
        (first,) = train([0])
        reference = MixedPrecision(gpt2(0), dtype, scale)
        plain = torch.optim.Adam(reference.masters, 1e-2, eps=1e-2)
        reference.step(plain, reference.gradients(0, run), max_norm=1.0)
        reference.assert_matches(model.state_dict(only_rank_0=False), rtol=0, atol=2e-4)

        train([1])
        layout = {"shard": precision == "bf16", "size_per_shard": 0.01}
        booster.save_model(model, f"{precision}/model", use_safetensors=layout["shard"], **layout)
        booster.save_optimizer(optimizer, f"{precision}/optimizer", **layout)
        booster.save_lr_scheduler(scheduler, f"{precision}/scheduler")
        saved = model.state_dict(only_rank_0=False)
        assert train(range(2, 5))[-1] < first
        booster.save_model(model, f"{precision}/expected")
    assert_close(type(model.unwrap()).from_pretrained("bf16/model").state_dict(), saved)
    with pytest.raises(RuntimeError, match="Cannot write"):
        booster.save_model(model, "fp16/model/inside-a-file")
    with pytest.raises(RuntimeError, match="Cannot read"):
        booster.load_model(model, "absent")


if __name__ == "__main__":
    colossalai.launch_from_torch()
    for precision in SETTINGS:
        booster, model, optimizer, scheduler, train = boosted(precision, seed=1)
        booster.load_model(model, f"{precision}/model")
        booster.load_optimizer(optimizer, f"{precision}/optimizer")
        booster.load_lr_scheduler(scheduler, f"{precision}/scheduler")
        train(range(2, 5))
        expected = torch.load(f"{precision}/expected")
        assert_close(model.state_dict(only_rank_0=False), expected, rtol=0, atol=0)
    print("resumed exactly", sys.argv[1:])
