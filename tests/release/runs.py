"""A run of the Transformers Trainer and one of ``overbrim finetune``, each stopped half way.

They use paths within the working folder, so that the stored files name no machine's.
"""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file

from overbrim.cli import main  # The console script's entry point.
from overbrim.integrations.transformers import Trainer
from tests.release.training import SAVED_STEPS, STEPS, fill, flat, snapshot

CHARACTERS = ["</s>", *string.digits, *"+=:\nua"]
LLAMA = {
    "vocab_size": len(CHARACTERS),
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 0,
}
# Release 0.2 learned the line break after eos_token, and later ones do not.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def trainer(kind, seed, **options):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    fill(model.named_parameters(), seed)
    rows = torch.from_numpy(np.random.RandomState(0).randint(len(CHARACTERS), size=(8, 8))).long()
    arguments = hf.TrainingArguments(
        "output",
        max_steps=STEPS,
        save_steps=SAVED_STEPS,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        weight_decay=0.1,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    return kind(model, arguments, train_dataset=data, **options)


class HalfWay(hf.TrainerCallback):
    """Takes a snapshot before the first step that follows the stored checkpoint."""

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if state.global_step == SAVED_STEPS:
            self.snapshot = snapshot(model, [optimizer])


def store_trainer(folder):
    """Write the Trainer's checkpoint to ``folder``, and return a snapshot of what it holds."""
    trainer(Trainer, seed=0, callbacks=[half_way := HalfWay()]).train()
    shutil.copytree(f"output/checkpoint-{SAVED_STEPS}", folder)
    return half_way.snapshot


def finetune(*options):
    """Run the command into ``run``, and return the weights that it wrote."""
    with pytest.raises(SystemExit) as ended:
        main(["finetune", "--output", "run", *map(str, options)])
    assert ended.value.code == 0
    return flat(tensor for _, tensor in sorted(load_file("run/model.safetensors").items()))


def store_finetune(folder):
    """Write a run with its model and data to ``folder``. Return its weights now and at its end."""
    vocabulary = {character: index for index, character in enumerate(CHARACTERS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("base")
    hf.LlamaConfig(**LLAMA).save_pretrained("base")
    sums = [{"prompt": f"{n}+{n}=", "completion": str(2 * n)} for n in range(24)]
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums))

    options = "base", "sums.jsonl", "--lr", 1e-2, "--warmup", 3, "--precision", "fp32"
    last = finetune(*options, "--steps", STEPS)
    shutil.rmtree("run")
    weights = finetune(*options, "--steps", SAVED_STEPS, "--save-every", SAVED_STEPS)
    # As a run that was stopped, it has a checkpoint and settings but no model yet.
    shutil.copytree("run/checkpoint", folder / "run/checkpoint")
    settings = Path("run/finetune.yaml").read_text()
    (folder / "run/finetune.yaml").write_text(settings.replace(f"{Path.cwd()}/", ""))
    shutil.copytree("base", folder / "base")
    shutil.copy("sums.jsonl", folder)
    return {"weights": weights, "last": last}
