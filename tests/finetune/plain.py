"""What finetune should compute, in plain PyTorch: one record at a time, with no padding."""

import re

import numpy as np
import torch
import transformers

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def held_out_losses(out):
    after, before = re.search(r"after: ([\d.]+) \(before: ([\d.]+)\)", out).groups()
    return float(before), float(after)


def mean_loss(model, sequences):
    """A sequence is a list of records, and a record is its tokens and its labels."""
    records = [record for sequence in sequences for record in sequence]
    logits = [model(tokens[None].to(model.device)).logits[0, :-1] for tokens, _ in records]
    targets = torch.cat([labels[1:] for _, labels in records]).to(model.device)
    return torch.nn.functional.cross_entropy(torch.cat(logits), targets)


def train_plainly(model, sequences, size, rates, weight_decay=0.0, clip=1.0):
    epochs = range(len(rates) * size // len(sequences) + 1)
    order = np.concatenate(
        [np.random.default_rng([0, epoch]).permutation(len(sequences)) for epoch in epochs]
    )
    groups = [
        {"params": [p], "weight_decay": weight_decay * (p.ndim > 1)} for p in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    for step, rate in enumerate(rates):
        for group in optimizer.param_groups:
            group["lr"] = rate
        mean_loss(model, [sequences[i] for i in order[step * size :][:size]]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
