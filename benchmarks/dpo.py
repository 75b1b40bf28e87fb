"""Speed and peaks of TRL's DPO with a full reference model. It knows nothing of Overbrim.

python benchmarks/random_model.py overflow FOLDER
overbrim run python benchmarks/dpo.py FOLDER [--pairs 2] [--seq-len 1024] [--accumulate 4]
"""

import argparse
import random
import resource
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer


class Laps(TrainerCallback):
    """Marks after clipping, as the bench does, so that a lap holds one whole update."""

    def __init__(self, warmup: int) -> None:
        self._warmup = warmup
        self.times: list[float] = []

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
            if len(self.times) < self._warmup:
                torch.cuda.reset_peak_memory_stats()
        self.times.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    defaults = {"pairs": 2, "seq-len": 1024, "accumulate": 4, "warmup": 2, "laps": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if (
        min(options.pairs, options.seq_len // 4, options.accumulate, options.warmup, options.laps)
        < 1
    ):
        parser.error("--seq-len must be at least 4, and the other numbers at least 1")

    tokenizer, chance = AutoTokenizer.from_pretrained(options.folder), random.Random(0)
    pairs, half = options.pairs * options.accumulate, options.seq_len // 2

    def texts(words: int) -> list[str]:
        rows = (chance.choices(range(3, len(tokenizer)), k=words) for _ in range(pairs))
        return ["".join(f" w{number} " for number in row) for row in rows]

    rest = options.seq_len - half - 1  # TRL adds the end token.
    # The same few pairs come again and again, so the loss must fall.
    columns = {"prompt": texts(half), "chosen": texts(rest), "rejected": texts(rest)}
    model, reference = (AutoModelForCausalLM.from_pretrained(options.folder) for _ in range(2))
    laps, on_gpu = Laps(options.warmup), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as output:
        arguments = DPOConfig(
            output,
            max_steps=options.warmup + options.laps,
            per_device_train_batch_size=options.pairs,
            gradient_accumulation_steps=options.accumulate,
            max_length=options.seq_len,
            bf16=on_gpu,
            logging_steps=1,
            save_strategy="no",
        )
        data = Dataset.from_dict(columns)
        DPOTrainer(model, reference, arguments, train_dataset=data, callbacks=[laps]).train()
    seconds = (laps.times[-1] - laps.times[options.warmup - 1]) / options.laps
    print(f"{seconds:.3f} s a step, {2 * pairs * options.seq_len / seconds:,.0f} tokens/s")
    print(f"host peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    if on_gpu:
        print(f"GPU peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB after the warm-up")


if __name__ == "__main__":
    main()
