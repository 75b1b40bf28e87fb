"""Times TRL's own ``GRPOTrainer``, patched as ``overbrim run`` patches it."""

from __future__ import annotations

import functools
import importlib
import json
import math
import os
import statistics
import tempfile
import time
from typing import Any

import torch
from huggingface_hub import constants as hub_constants
from transformers import PrinterCallback, TrainerCallback

import overbrim
from overbrim.bench.contenders import cap_bytes, trained_model
from overbrim.bench.generation import StepTimer
from overbrim.bench.measure import Tell, capped_device, stats_of, tell_ready
from overbrim.bench.models import random_prompts, word_tokenizer
from overbrim.bench.workloads import Sampling, Workload
from overbrim.integrations.run.patches import BY_MODULE
from overbrim.platform import run_flags


class _Timing(TrainerCallback):
    """Tells the seconds of each step, and of the ``generate()`` call in it."""

    def __init__(self, sampling: Sampling, warmup: int, started: float, tell: Tell) -> None:
        self._sampling, self._warmup, self._started, self._tell = sampling, warmup, started, tell

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        tell_ready("overbrim", model, self._started, self._tell)  # The Trainer has prepared it.
        self._timer = StepTimer(model, self._sampling, self._warmup, self._tell)
        model.generate = functools.partial(self._timer.time_call, model.generate)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._timer.end_step(trained=True)


def measure_grpo(workload: Workload, warmup: int, steps: int, tell: Tell) -> None:
    """Train by GRPO. The patches last, so this needs a process of its own."""
    assert workload.sampling is not None
    _patch_as_run_does()
    from trl import GRPOTrainer

    started = time.perf_counter()
    with capped_device("overbrim", workload, tell) as device, tempfile.TemporaryDirectory() as out:
        cap = cap_bytes(workload, device)
        os.environ[run_flags.FLAGS] = json.dumps({} if cap is None else {"device_memory": cap})
        torch.manual_seed(0)
        with overbrim.lazy_init(), device:
            model: Any = trained_model(workload, device)
        # As in a published checkpoint. TRL does not ask for the cache, and would run without one.
        model.config.use_cache = model.generation_config.use_cache = True
        trainer = GRPOTrainer(
            model,
            reward_funcs=_mean_token,
            args=_arguments(workload, device, out, warmup + steps),
            train_dataset=_prompts(workload, warmup + steps),
            processing_class=word_tokenizer(workload.shape.vocabulary),
            callbacks=[_Timing(workload.sampling, warmup, started, tell)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        norms = [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]
        tell({"grad_norms": [norm if math.isfinite(norm) else None for norm in norms]})
        tell(stats_of("overbrim", model))


def _patch_as_run_does() -> None:
    hub_constants.HF_HUB_OFFLINE = True  # Or TRL would report each trainer that is made.
    for name, patch in BY_MODULE.items():
        if name.startswith(("accelerate.accelerator", "transformers.")):
            patch(importlib.import_module(name))


def _mean_token(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing, and differs between completions."""
    return [statistics.fmean(tokens) for tokens in completion_ids]


def _arguments(workload: Workload, device: torch.device, folder: str, steps: int) -> Any:
    from trl import GRPOConfig

    assert workload.sampling is not None
    return GRPOConfig(
        folder,
        max_steps=steps,
        learning_rate=workload.lr,
        per_device_train_batch_size=workload.batch_size,
        gradient_accumulation_steps=workload.micro_batches,
        num_generations=workload.sampling.grpo_generations,
        max_completion_length=workload.sampling.new_tokens,
        generation_kwargs={"min_new_tokens": workload.sampling.new_tokens},
        bf16=device.type == "cuda",
        use_cpu=device.type == "cpu",
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        save_strategy="no",
    )


def _prompts(workload: Workload, steps: int) -> Any:
    """Return new prompts for every step, so that the padded length changes as with real data."""
    from datasets import Dataset

    sampling = workload.sampling
    assert sampling is not None and sampling.grpo_generations is not None
    count, spread = steps * sampling.rows // sampling.grpo_generations, sampling.prompt_len // 8
    lengths = sampling.prompt_len - spread, sampling.prompt_len + spread
    prompts = random_prompts(workload.shape.vocabulary, count, *lengths)
    return Dataset.from_dict({"prompt": [" ".join(f"w{i}" for i in row) for row in prompts]})
