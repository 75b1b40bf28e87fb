"""What the bench asks of DeepSpeed, which no extra installs."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from overbrim.bench import contenders, sharded_peers
from overbrim.bench.measure import measure
from overbrim.bench.workloads import WORKLOADS


class PlainEngine(nn.Module):
    """Plain PyTorch behind DeepSpeed's calls: ``step()`` follows each backward, and counts them."""

    def __init__(self, model, workload, device):
        super().__init__()
        self.model, self.steps = model, 0
        self.config = sharded_peers.deepspeed_config(workload, model.num_parameters())
        self.optimizer = torch.optim.AdamW(model.parameters(), **self.config["optimizer"]["params"])

    def forward(self, **batch):
        return self.model(**batch)

    def backward(self, loss, scale_wrt_gas=True):
        (loss / self.config["gradient_accumulation_steps"] if scale_wrt_gas else loss).backward()

    def is_gradient_accumulation_boundary(self):
        return (self.steps + 1) % self.config["gradient_accumulation_steps"] == 0

    def step(self):
        if self.is_gradient_accumulation_boundary():
            self.norm = nn.utils.clip_grad_norm_(
                self.parameters(), self.config["gradient_clipping"]
            )
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.steps += 1

    def get_global_grad_norm(self):
        return self.norm


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_each_timed_step_holds_one_whole_update(micro_batches, monkeypatch):
    build = contenders.recomputing_model
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(contenders, "recomputing_model", lambda w, dtype: build(w, torch.float32))
    monkeypatch.setattr(sharded_peers, "start_deepspeed", PlainEngine)
    workload, theirs, plain = replace(WORKLOADS["tiny"], micro_batches=micro_batches), {}, {}
    measure("deepspeed", workload, 2, 1, theirs.update)
    measure("pytorch", workload, 2, 1, plain.update)
    assert theirs["losses"] == pytest.approx(plain["losses"], rel=1e-6)
    assert theirs["clipped_steps"] == 2


@pytest.mark.parametrize(
    ("name", "parameters", "settings"),
    [
        ("small-gpu", 5.1e9, {"offload_optimizer", "reflow"}),
        ("overflow", 8e9, {"offload_optimizer", "reflow"}),
        ("context-64k-small-gpu", 8e9, {"offload_optimizer", "reflow", "offload_param"}),
        ("lora", 8e9, set()),
    ],
)
def test_only_what_does_not_fit_is_offloaded(name, parameters, settings):
    zero = sharded_peers.deepspeed_config(WORKLOADS[name], parameters)["zero_optimization"]
    assert zero.keys() - {"stage"} == settings
