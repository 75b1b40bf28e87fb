"""What ``overbrim run`` does to a program that prepares nothing: python THIS MODEL"""

import os
import sys
from unittest import mock

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.distributed import fsdp

from overbrim import InvalidInput, Unsupported
from overbrim.lazy import is_lazy


def initialize_deepspeed():
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
        import deepspeed

    deepspeed.initialize(model=torch.nn.Linear(2, 2))


for ask in (
    lambda: fsdp.fully_shard(torch.nn.Linear(2, 2)),
    lambda: fsdp.FullyShardedDataParallel(torch.nn.Linear(2, 2)),
    initialize_deepspeed,
):
    with pytest.raises(Unsupported, match=r"call overbrim\.prepare instead"):
        ask()

with pytest.raises(InvalidInput, match="--state had no effect: SGD is taking a step"):
    torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step()

for use in (
    lambda model: model.generate(torch.ones(1, 2).long(), max_new_tokens=1),
    torch.nn.DataParallel,
):
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        sys.argv[1], device_map="cpu", low_cpu_mem_usage=True, output_loading_info=True
    )
    assert all(map(is_lazy, model.parameters())) and not any(report.values())
    use(model)
    assert {type(param) for param in model.parameters()} == {torch.nn.Parameter}
    stored = load_file(f"{sys.argv[1]}/model.safetensors")
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0, check_device=False)
