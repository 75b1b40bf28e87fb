"""Peak host memory and time of each stage, from a Hugging Face folder to a Hugging Face folder.

python -m tests.checkpoints.measuring FOLDER LAYERS... prints a line of JSON for each size.
"""

import gc
import json
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import overbrim

MIB = 2**20
SPARE_BYTES = 64 * MIB  # What the host budget leaves for a background save.


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def write_source(folder, layers):
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    with overbrim.lazy_init():
        model = LlamaForCausalLM(LlamaConfig(**shape, vocab_size=1000, num_hidden_layers=layers))
    overbrim.export(folder, overbrim.prepare(model)[0])


def measure(folder, layers):
    write_source(folder / "in", layers)
    gc.collect()
    idle_bytes, stages = status_bytes("VmRSS"), {}

    @contextmanager
    def stage(name):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, started = status_bytes("VmRSS"), time.monotonic()
        yield
        peak, seconds = status_bytes("VmHWM"), round(time.monotonic() - started, 2)
        stages[name] = {
            "peak_mib": (peak - idle_bytes) // MIB,
            "rise_mib": (peak - before) // MIB,
            "seconds": seconds,
        }

    with stage("from_pretrained and prepare"):
        model = overbrim.from_pretrained(folder / "in")
        optimizer = torch.optim.AdamW(model.parameters())
        config = overbrim.Config(precision="bf16", state="host", weights="streamed")
        overbrim.prepare(model, optimizer, config)
    tokens = torch.arange(2).view(1, 2)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    model(tokens)  # Waits for the update.
    with stage("save"):
        overbrim.save(folder / "c", model, optimizer)
    with stage("load"):
        overbrim.load(folder / "c", model, optimizer)
    with stage("export"):
        overbrim.export(folder / "out", model)
    ledger = optimizer.engine.host_ledger
    ledger.budget_bytes = ledger.used_bytes + SPARE_BYTES
    with stage("save in the background"):
        overbrim.save(folder / "c", model, optimizer, wait=False).result()
    stats = overbrim.stats(model)
    return {
        "parameters": model.num_parameters(),
        "plan_mib": (stats.host_bytes + stats.peak_device_bytes) // MIB,
        "largest_mib": 4 * max(param.numel() for param in model.parameters()) // MIB,
        "stages": stages,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for layers in sys.argv[2:]:
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
            print(json.dumps(measure(Path(folder), int(layers))), flush=True)
