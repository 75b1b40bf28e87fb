"""Programs for Accelerate, the Trainer and TRL, written as for DDP. None knows of Overbrim.

python unedited.py MODELS OUTPUT [FOLDER/]NAME...

Among the names, VARIABLE=VALUE sets the environment for the programs that follow it.
"""

import gc
import json
import os
import sys
from pathlib import Path

import datasets
import torch
import transformers as hf
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

CPU = not torch.cuda.is_available()
TOKENS = torch.randint(3, 32, (16, 8), generator=torch.Generator().manual_seed(0))
TEXTS = [" ".join(f"w{token}" for token in row[:3]) for row in TOKENS.tolist()]
UNEVEN_TEXTS = [
    " ".join(f"w{token}" for token in row[: 1 + index % 8])
    for index, row in enumerate(TOKENS.tolist())
]


def arguments(kind, output, **more):
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    settings |= {"gradient_accumulation_steps": 2, "adam_epsilon": 1e-3, "max_grad_norm": 0.5}
    settings |= {"use_cpu": CPU, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(output), **settings | more)


def accelerate(models, output):
    def build():
        accelerator = Accelerator(cpu=CPU, gradient_accumulation_steps=2)
        model = hf.AutoModelForCausalLM.from_pretrained(models / "policy").train()
        teacher = hf.AutoModelForCausalLM.from_pretrained(models / "teacher").to(accelerator.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        given = teacher, model, optimizer, schedule, DataLoader(TOKENS, batch_size=2)
        return accelerator, *accelerator.prepare(*given)

    def epoch(accelerator, teacher, model, optimizer, schedule, loader):
        for tokens in loader:
            with accelerator.accumulate(model):
                with torch.no_grad():
                    target = teacher(tokens).logits
                result = model(tokens, labels=tokens)
                accelerator.backward(result.loss + (result.logits - target).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()

    epoch(*(first := build()))
    first[0].save_state(output / "state")
    first[0].wait_for_everyone()
    accelerator, _, model, *_ = second = build()
    accelerator.load_state(output / "state")
    epoch(*second)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(output)


def trainer(models, output):
    class Distiller(hf.Trainer):
        def __init__(self, teacher, **options):
            super().__init__(**options)
            self.teacher = teacher.to(self.args.device)

        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                target = self.teacher(**inputs).logits
            return (result := model(**inputs)).loss + (result.logits - target).square().mean()

    for start in (None, str(output / "checkpoint-2")):
        running = Distiller(
            hf.LlamaForCausalLM.from_pretrained(models / "teacher"),
            model=hf.LlamaForCausalLM.from_pretrained(models / "policy", attention_dropout=0.1),
            args=arguments(hf.TrainingArguments, output, save_strategy="steps", save_steps=2),
            train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        )
        running.train(start)
        running.accelerator.wait_for_everyone()
    running.save_model()


def sft(models, output):
    data = datasets.Dataset.from_dict({"text": TEXTS})
    settings = arguments(trl.SFTConfig, output)
    running = trl.SFTTrainer(str(models / "policy"), settings, train_dataset=data)
    running.train()
    running.save_model()


def dpo(models, output):
    answers = [f" {text}" for text in TEXTS]
    columns = {"prompt": TEXTS, "chosen": answers[::-1], "rejected": answers}
    settings = arguments(trl.DPOConfig, output, sync_ref_model=True, ref_model_sync_steps=2)
    data = datasets.Dataset.from_dict(columns)
    running = trl.DPOTrainer(str(models / "policy"), args=settings, train_dataset=data)
    running.train()
    running.save_model()


def on_policy(kind, config, models, output, given, **options):
    """Train on the policy's own samples, and write down each rank's prompts and completions."""
    options = {"max_completion_length": 12, "max_steps": 2} | options
    running = kind(
        str(models / "policy"),
        str(models / given),
        args=arguments(config, output, **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": UNEVEN_TEXTS}),
    )
    calls, generate = [], running._generate_single_turn

    def recorded(prompts, *args, **kwargs):
        result = generate(prompts, *args, **kwargs)
        completions = result[0] if isinstance(result, tuple) else result
        calls.append({"prompts": prompts, "completions": completions})
        return result

    running._generate_single_turn = recorded
    running.train()
    running.save_model()
    output.mkdir(parents=True, exist_ok=True)
    (output / f"samples-{running.args.process_index}.json").write_text(json.dumps(calls))


def grpo(models, output, **more):
    # Without padding to a multiple, the ranks' batches differ in shape too.
    options = {"num_generations": 2, "beta": 0.1, "pad_to_multiple_of": None} | more
    on_policy(trl.GRPOTrainer, trl.GRPOConfig, models, output, "reward", **options)


def grpo_continuous(models, output):
    # Transformers' thread batches whichever requests have arrived, and the random draws follow the
    # batches. So only with one request a batch does a stock run repeat.
    batching = {"num_blocks": 16, "max_batch_tokens": 32, "max_requests_per_batch": 1}
    options = {"transformers_continuous_batching_config": batching, "beta": 0.0}
    grpo(models, output, use_transformers_continuous_batching=True, **options)


def rloo(models, output):
    on_policy(trl.RLOOTrainer, trl.RLOOConfig, models, output, "reward", num_generations=2)


def distillation(models, output):
    on_policy(trl.DistillationTrainer, trl.DistillationConfig, models, output, "teacher")


if __name__ == "__main__":
    if "pytest" not in sys.modules:
        trl.SFTTrainer, trl.DPOTrainer, trl.GRPOTrainer  # noqa: B018
        trl.RLOOTrainer, trl.DistillationTrainer  # noqa: B018
        gc.freeze()  # Or each full collection would walk all that was imported.
    for name in sys.argv[3:]:
        if "=" in name:
            os.environ.update([name.split("=", 1)])
            continue
        AcceleratorState._reset_state(reset_partial_state=True)  # As in a process of its own.
        globals()[Path(name).name](Path(sys.argv[1]), Path(sys.argv[2], name))
