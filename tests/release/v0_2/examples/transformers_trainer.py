"""The Transformers Trainer. Only the import changes.

python examples/transformers_trainer.py OUTPUT        (or: torchrun --nproc-per-node 2 ...)
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

import overbrim
from overbrim.integrations.transformers import Trainer


def main(output: str) -> None:
    torch.manual_seed(0)
    shape = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    with overbrim.lazy_init():  # For a real model: overbrim.from_pretrained(name)
        model = LlamaForCausalLM(shape)
    counting = [(torch.arange(16) + start) % 64 for start in range(64)]
    arguments = TrainingArguments(
        output,
        max_steps=10,
        learning_rate=1e-2,
        logging_steps=5,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
        overbrim_config=overbrim.Config(state="host"),  # optional
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(sys.argv[1])
