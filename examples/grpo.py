"""GRPO teaches a small model to name the last digit of a number. This is plain TRL.

overbrim run python examples/grpo.py OUTPUT [MODEL [STEPS]]
"""

import random
import re
import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

HELD_OUT = 32


def questions() -> list[dict]:
    numbers = random.sample(range(1000, 10000), 2000)
    return [{"prompt": f"The last digit of {n} is", "answer": n % 10} for n in numbers]


def correct(completions: list[str], answer: list[int], **_) -> list[float]:
    """Reward a completion whose first number is the answer."""
    numbers = [re.findall(r"\d+", text)[:1] for text in completions]
    return [float(found == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def main(output: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "30"):
    random.seed(0)
    rows, on_gpu = questions(), torch.cuda.is_available()
    arguments = GRPOConfig(
        output,
        max_steps=int(steps),
        learning_rate=1e-5,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        num_generations=8,
        num_generations_eval=4,
        max_completion_length=4,
        pad_to_multiple_of=None,  # TRL would pad these short rows to 128 tokens.
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=5,
        disable_tqdm=True,
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=correct,
        args=arguments,
        train_dataset=Dataset.from_list(rows[HELD_OUT:]),
        eval_dataset=Dataset.from_list(rows[:HELD_OUT]),
    )

    def held_out_reward() -> float:
        trainer.evaluate()
        return trainer.state.log_history[-1]["eval_reward"]

    before = held_out_reward()
    trainer.train()
    after = held_out_reward()
    trainer.save_model()
    trainer.accelerator.print(f"Mean reward on held-out questions: {before:.2f} -> {after:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
