"""Seconds a step of a bench workload through the Trainer, to set beside `overbrim bench`.

python benchmarks/trainer.py [--workload overflow] [--warmup 2] [--laps 10]
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import torch
from transformers import TrainerCallback, TrainingArguments

import overbrim
from overbrim.bench.contenders import config_for
from overbrim.bench.machine import Stopwatch
from overbrim.bench.models import stock_model
from overbrim.bench.workloads import find_workload
from overbrim.integrations.transformers import Trainer


class Laps(TrainerCallback):
    """Marks where the bench does, after clipping, so that a lap holds one whole update."""

    def __init__(self, stopwatch: Stopwatch, warmup: int) -> None:
        self._stopwatch, self._warmup = stopwatch, warmup

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step + 1 >= self._warmup:
            self._stopwatch.record_event()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="overflow")
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--laps", type=int, default=10)
    options = parser.parse_args()
    if min(options.warmup, options.laps) < 1:
        parser.error("--warmup and --laps must be at least 1")

    started, on_gpu = time.perf_counter(), torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    workload, steps = find_workload(options.workload, has_gpu=on_gpu), options.warmup + options.laps
    torch.manual_seed(0)
    with overbrim.lazy_init(), device:
        model = stock_model(workload, torch.float32)
    # As in the bench, the same few rows come again and again, so the loss must fall.
    size = workload.batch_size * workload.micro_batches, workload.seq_len
    rows = torch.randint(workload.shape.vocabulary, size)
    stopwatch = Stopwatch(device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=workload.batch_size,
            gradient_accumulation_steps=workload.micro_batches,
            learning_rate=workload.lr,
            lr_scheduler_type="constant",
            weight_decay=0.01,
            bf16=on_gpu,
            save_strategy="no",
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows] * steps,
            callbacks=[Laps(stopwatch, options.warmup)],
            overbrim_config=config_for(workload, device),
        )
        trainer.train()
    if on_gpu:
        torch.cuda.synchronize()
    laps = stopwatch.lap_seconds()
    print(f"laps: {' '.join(f'{lap:.3f}' for lap in laps)}")
    print(f"{overbrim.stats(model)}; {time.perf_counter() - started:.0f} s in all")
    print(f"{options.workload}: {statistics.fmean(laps):.3f} s a step (mean of {len(laps)})")


if __name__ == "__main__":
    main()
