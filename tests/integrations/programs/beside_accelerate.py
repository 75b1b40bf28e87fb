"""What ``overbrim run`` does to a program that prepares nothing: python THIS MODEL"""

import os
import sys
from unittest import mock

import accelerate
import pytest
import torch
import transformers as hf
from accelerate.commands import launch
from safetensors.torch import load_file
from torch.distributed import fsdp

from overbrim import Unsupported
from overbrim.lazy import is_lazy


def launched_with_fsdp():
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        accelerate.Accelerator()


for ask in (
    lambda: hf.TrainingArguments("unused", deepspeed="zero3.json"),
    lambda: hf.TrainingArguments("unused", fsdp="full_shard"),
    lambda: accelerate.DeepSpeedPlugin(zero_stage=3),
    lambda: launch.launch_command(
        launch.launch_command_parser().parse_args(["--use_deepspeed", "x"])
    ),
    lambda: fsdp.fully_shard(torch.nn.Linear(2, 2)),
    lambda: fsdp.FullyShardedDataParallel(torch.nn.Linear(2, 2)),
    launched_with_fsdp,
):
    with pytest.raises(Unsupported, match=r"--state host .* --weights streamed"):
        ask()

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
