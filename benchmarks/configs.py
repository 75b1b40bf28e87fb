"""A Trainer program with a ZeRO-3 or a bitsandbytes config, or its loop through `prepare`.

python benchmarks/random_model.py overflow FOLDER
overbrim run python benchmarks/configs.py FOLDER zero3
overbrim run --device-memory 12GiB python benchmarks/configs.py FOLDER qlora --cap-gib 12
python benchmarks/configs.py FOLDER qlora --cap-gib 12 --prepare
"""

import argparse
import itertools
import statistics
import tempfile
import time
from typing import Any

import peft
import torch
import transformers

ZERO_3 = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
RATES = {"zero3": 1e-5, "qlora": 1e-4}
ON_GPU = torch.cuda.is_available()


class Laps(transformers.TrainerCallback):
    """Marks after clipping, as the bench does, so that a lap holds one whole update."""

    def __init__(self) -> None:
        self.marks: list[Any] = []

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.marks.append(torch.cuda.Event(enable_timing=True) if ON_GPU else time.perf_counter())
        if ON_GPU:
            self.marks[-1].record()

    def seconds(self) -> list[float]:
        if not ON_GPU:
            return [end - start for start, end in itertools.pairwise(self.marks)]
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(self.marks)]


def with_adapters(model: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def through_trainer(options: Any, rows: torch.Tensor, laps: Laps) -> float:
    """This knows nothing of Overbrim."""
    loading: dict[str, Any] = {"dtype": torch.bfloat16}
    if options.job == "qlora":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.folder, **loading)
    if options.job == "qlora":
        model = with_adapters(peft.prepare_model_for_kbit_training(model))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            gradient_accumulation_steps=options.accumulate,
            learning_rate=RATES[options.job],
            lr_scheduler_type="constant",
            bf16=True,
            use_cpu=not ON_GPU,
            deepspeed=ZERO_3 if options.job == "zero3" else None,
            train_sampling_strategy="sequential",
            logging_steps=options.steps,
            disable_tqdm=True,
            save_strategy="no",
        )
        data = [{"input_ids": row, "labels": row} for row in rows] * options.steps
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[laps])
        return trainer.train().training_loss


def through_prepare(options: Any, rows: torch.Tensor, laps: Laps) -> float:
    import overbrim

    model = overbrim.from_pretrained(options.folder, dtype=torch.bfloat16, use_cache=False).train()
    model = with_adapters(model) if options.job == "qlora" else model
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATES[options.job], weight_decay=0.0)
    config = overbrim.Config(
        precision="bf16",
        quantize="nf4" if options.job == "qlora" else None,
        device_memory=options.cap_gib and options.cap_gib << 30,
    )
    overbrim.prepare(model, optimizer, config)
    batches, losses = rows.split(options.batch_size), []
    for _ in range(options.steps):
        for batch in (each.to("cuda" if ON_GPU else "cpu") for each in batches):
            losses.append((loss := model(input_ids=batch, labels=batch).loss).detach())
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        laps.on_pre_optimizer_step()
        optimizer.step()
        optimizer.zero_grad()
    print(overbrim.stats(model).plan)
    return statistics.fmean(map(float, losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("job", choices=RATES)
    parser.add_argument("--prepare", action="store_true", help="a plain loop, for comparison")
    parser.add_argument("--cap-gib", type=int, help="limit the GPU's allocator")
    defaults = {"batch-size": 4, "seq-len": 2048, "accumulate": 1, "warmup": 4, "laps": 20}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(getattr(options, name.replace("-", "_")) for name in defaults) < 1:
        parser.error("every number must be at least 1")
    options.steps = options.warmup + options.laps
    if options.cap_gib and ON_GPU:
        whole = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((options.cap_gib << 30) / whole)

    torch.manual_seed(0)
    words, laps = transformers.AutoConfig.from_pretrained(options.folder).vocab_size, Laps()
    # The same few rows come again and again, so the loss must fall.
    rows = torch.randint(words, (options.batch_size * options.accumulate, options.seq_len))
    loss = (through_prepare if options.prepare else through_trainer)(options, rows, laps)
    timed = laps.seconds()[-options.laps :]
    print(f"laps: {' '.join(f'{lap:.3f}' for lap in laps.seconds())}")
    print(f"{statistics.fmean(timed):.3f} s a step; mean loss {loss:.4f}")
    if ON_GPU:
        print(f"GPU peak {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
