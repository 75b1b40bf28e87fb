"""What LLaMA-Factory, axolotl and ms-swift do around a Trainer: python THIS MODEL FOLDER

It runs under ``overbrim run --state host``, where DeepSpeed is not installed.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

import accelerate
import deepspeed.comm
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from accelerate.utils import DummyOptim
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import set_z3_leaf_modules
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, is_deepspeed_zero3_enabled
from transformers.utils.versions import require_version

import overbrim

source, folder = sys.argv[1], Path(sys.argv[2])
ROWS = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
ON_CPU = not torch.cuda.is_available()
zero = {"train_batch_size": "auto", "zero_optimization": {"stage": 3}}
zero["optimizer"] = {"type": "SGD", "params": {"lr": "auto"}}
(file := folder / "zero3.json").write_text(json.dumps(zero))


def load():
    return hf.AutoModelForCausalLM.from_pretrained(source)


def arguments(**changes):
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "use_cpu": ON_CPU}
    return hf.TrainingArguments(str(folder), gradient_accumulation_steps=2, **settings, **changes)


class ByName(hf.Trainer):
    """Calls the stock methods by name, and clears Accelerate's state."""

    def __init__(self, reference=None, **options):
        hf.Trainer.__init__(self, train_dataset=ROWS, **options)
        if reference is not None:
            assert not self.is_deepspeed_enabled
            self.reference = self.accelerator.prepare_model(reference, evaluation_mode=True)

    def create_accelerator_and_postprocess(self):
        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ["ACCELERATE_USE_CPU"] = str(ON_CPU)
        hf.Trainer.create_accelerator_and_postprocess(self)

    def create_optimizer(self, *args, **kwargs):
        return hf.Trainer.create_optimizer(self, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir):
        hf.Trainer._save_optimizer_and_scheduler(self, output_dir)


# A loop of the program's own gets the flags too.
model = load()
model, optimizer = overbrim.prepare(model, torch.optim.AdamW(model.parameters()))
assert overbrim.stats(model).host_parameters > 0


@dataclasses.dataclass
class Derived(hf.TrainingArguments):
    def __post_init__(self):
        super().__post_init__()
        self.steps_per_generation = self.gradient_accumulation_steps


derived = Derived(str(folder), deepspeed={"gradient_accumulation_steps": 4}, use_cpu=ON_CPU)
assert (derived.steps_per_generation, derived.local_rank) == (4, 0)
with FSDP.state_dict_type(model), deepspeed.zero.GatheredParameters(model.parameters()):
    assert not any(hasattr(param, "ds_id") for param in model.parameters()) and ZeroParamStatus

require_version("deepspeed>=0.9")
# TRL makes its own class of arguments from the fields of the given one.
copied = dataclasses.replace(arguments(deepspeed=str(file)))
assert not copied.deepspeed  # Or LLaMA-Factory would insist on torchrun.
trainer = ByName(load(), model=load(), args=copied)
trainer.accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 2
trainer.train()
assert isinstance(trainer.optimizer.optimizer, torch.optim.SGD)
assert overbrim.stats(trainer.model).host_parameters > 0
assert (folder / "checkpoint-1/overbrim").is_dir()

trainer = ByName(model=load(), args=arguments(fsdp="full_shard auto_wrap", optim="adamw_8bit"))
trainer.train()
assert isinstance(trainer.optimizer.optimizer, torch.optim.AdamW)

os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(file)
os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = "3"
deepspeed.comm.init_distributed(dist_backend="nccl", auto_mpi_discovery=False)
accelerate.PartialState()
kept = HfTrainerDeepSpeedConfig(str(file))
assert kept.is_zero3() and not is_deepspeed_zero3_enabled()
assert "ACCELERATE_DEEPSPEED_ZERO_STAGE" not in os.environ
assert "optimizer" in accelerate.DeepSpeedPlugin(zero3_init_flag=False).deepspeed_config
set_z3_leaf_modules(model := load(), [])


class OwnAccelerator(accelerate.Accelerator):
    def __init__(self):
        accelerate.Accelerator.__init__(self)


accelerator = OwnAccelerator()
assert "optimizer" in AcceleratorState().deepspeed_plugin.deepspeed_config
model, optimizer = accelerator.prepare(model, DummyOptim(model.parameters(), lr=0.25))
assert optimizer.param_groups[0]["lr"] == 0.25 and overbrim.stats(model).host_parameters > 0
