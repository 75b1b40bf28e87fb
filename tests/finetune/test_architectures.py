"""``finetune`` and ``plan`` with their defaults, on one architecture of each family.

``python -m tests.finetune.test_architectures [KIND...]`` tries them all, which takes many minutes.
"""

import contextlib
import io
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.models.bamba import modeling_bamba

from overbrim.cli import main
from overbrim.finetune import architectures, training
from tests.finetune import small_models
from tests.support.metered import on_cpu

pytestmark = on_cpu

# Capitals and digits, since bytes are the tokens and the vocabulary has 96.
RECORDS = [(f"{n}+{n}?", f"IT IS {2 * n}{'!' * (n % 4)}") for n in range(6, 18)]
OPTIONS = "--seq-len 48 --steps 2 --warmup 0 --lr 1e-2 --held-out 3 --lora --lora-rank 2 --merge"
# In older releases of Transformers, a linear-attention layer has no function that we can replace.
PACKS_HYBRIDS = hasattr(modeling_bamba, "mamba2_chunk_scan")
# Whether records share a row, and the end of a name that must be adapted.
FAMILIES = {
    "llama": (True, "down_proj"),
    "gpt2": (True, "c_attn"),
    "gpt_oss": (True, "experts.gate_up_proj"),
    "qwen2_moe": (True, "experts.down_proj"),
    "llama4_text": (True, "experts.gate_up_proj"),
    "qwen3_vl": (True, "down_proj"),
    "openai-gpt": (False, "c_attn"),
    "lfm2": (False, "conv.in_proj"),
    "bamba": (PACKS_HYBRIDS, "mamba.in_proj"),
    "qwen3_5_text": (PACKS_HYBRIDS, "linear_attn.out_proj"),
}


class Refused(Exception):
    pass


def overbrim(*arguments):
    out, err = io.StringIO(), io.StringIO()
    redirected = contextlib.redirect_stdout(out), contextlib.redirect_stderr(err)
    with redirected[0], redirected[1], pytest.raises(SystemExit) as ended:
        main([str(each) for each in arguments])
    if ended.value.code:
        raise Refused(f"{arguments[0]}: {err.getvalue().rpartition('Error: ')[2]}")
    return out.getvalue()


@contextlib.contextmanager
def watching():
    """Yield the inputs and the loss of each pass before the first update, and the last model."""
    passes, models, stock = [], [], training.Training._loss

    def loss(self, rows):
        found, models[:] = stock(self, rows), [self.model]
        if self._at.step == 0 and not self.model.training:
            passes.append((training.model_inputs(rows, "cpu"), found.item()))
        return found

    with mock.patch.object(training.Training, "_loss", loss):
        yield passes, models


@torch.no_grad()
def loss_alone(model, inputs):
    """Return the batch's loss from a forward for each record, with no padding."""
    logits, targets = [], []
    for ids, labels in zip(inputs["input_ids"], inputs["labels"], strict=True):
        text = bytes(ids.tolist()).decode()
        for record in re.finditer(r"\d[^.]*\.", text):
            start, end = record.span()
            logits.append(model(input_ids=ids[None, start:end], use_cache=False).logits[0, :-1])
            targets.append(labels[start + 1 : end])
    assert (torch.cat(targets) >= 0).sum() == (inputs["labels"] >= 0).sum()
    return F.cross_entropy(torch.cat(logits), torch.cat(targets)).item()


def check(base, folder):
    """Return whether records shared a row, and what was adapted."""
    base.save_pretrained(folder / "base")
    rows = ({"prompt": prompt, "completion": f"{reply}."} for prompt, reply in RECORDS)
    (folder / "sums.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with watching() as (passes, models):
        arguments = folder / "base", folder / "sums.jsonl", "--output", folder / "out"
        out = overbrim("finetune", *arguments, *OPTIONS.split())
    auto = architectures.auto_class(base.config)
    base = auto.from_pretrained(folder / "base")
    for inputs, loss in passes:
        assert loss == pytest.approx(loss_alone(base, inputs), abs=1e-5, rel=1e-5), "not alone"

    def logits(model):
        with torch.no_grad():
            ids = torch.tensor([list(b"21+21?\nIT IS 42.")])
            return model.eval()(input_ids=ids, use_cache=False).logits.clone()

    before, trained = logits(base), logits(models[0])
    assert (trained - before).abs().max() > 1e-4, "not trained"
    for loaded in (
        auto.from_pretrained(folder / "out"),
        peft.PeftModel.from_pretrained(base, folder / "out" / "adapter"),
    ):
        torch.testing.assert_close(logits(loaded), trained, rtol=1e-4, atol=1e-5)
    adapted = re.search(r"LoRA of rank 2 trains .*, on (.*)\.", out)
    assert not re.search(r"router|(mlp|moe|forward)\.gate\b|visual|vision", adapted[1])
    plan = "--batch-size 1 --seq-len 32 --gpu H100 --lora --lora-rank 2"
    assert adapted[0] in overbrim("plan", folder / "base", *plan.split())
    tensors = load_file(folder / "out/adapter/adapter_model.safetensors")
    idle = [key for key, value in tensors.items() if "lora_B" in key and not value.any()]
    return "position_ids" in passes[0][0], adapted[1].split(", "), idle


@pytest.mark.parametrize("kind", FAMILIES)
def test_records_stay_apart_and_the_merged_model_is_the_trained_one(kind, tmp_path):
    packed, adapted, idle = check(small_models.build(kind), tmp_path)
    assert packed == FAMILIES[kind][0] and not idle
    assert any(name.endswith(FAMILIES[kind][1]) for name in adapted)


def _outcome(kind):
    try:
        base = small_models.build(kind)
    except Exception as error:
        return f"NOT BUILT {error!r:.100}"
    try:
        with tempfile.TemporaryDirectory() as folder:
            packed, adapted, idle = check(base, Path(folder))
    except Refused as error:
        return f"REFUSED {error!s:.400}"
    except Exception as error:
        return f"FAILED {error!r:.400}"
    return f"ok, {'packed' if packed else 'unpacked'}; {' '.join(adapted)}; idle: {idle[:2]}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or small_models.KINDS:
        print(name, " ".join(_outcome(name).split()), flush=True)
