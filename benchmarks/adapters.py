"""Held-out loss of LoRA on a pretrained model in each format, and of peft with bitsandbytes.

python benchmarks/adapters.py bitsandbytes nf4 int8 fp8 unquantized
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import overbrim

FORMATS = ("bitsandbytes", "nf4", "int8", "fp8", "unquantized")
LENGTH, HELD_OUT, RATE = 64, 32, 3e-4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sequences(name):
    """Return Python's manual as rows for training, and rows from its end that are held out."""
    # Some topics repeat others, and no line may be on both sides.
    text = "\n".join(dict.fromkeys("\n".join(topics.values()).splitlines()))
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH).to(DEVICE)
    order = torch.randperm(len(rows) - HELD_OUT, generator=torch.Generator().manual_seed(0))
    return rows[order], rows[-HELD_OUT:]


def with_bitsandbytes(name):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": config, "dtype": torch.float32, "device_map": DEVICE}
    return AutoModelForCausalLM.from_pretrained(name, **options)


def build(name, kind):
    stock = kind == "bitsandbytes"
    base = with_bitsandbytes(name) if stock else overbrim.from_pretrained(name, dtype="float32")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    generator = torch.Generator().manual_seed(0)  # Every contender starts from the same adapters.
    for key, param in model.named_parameters():
        if "lora_A" in key:
            start = (2 * torch.rand(param.shape, generator=generator) - 1) / param.size(1) ** 0.5
            param.data.copy_(start)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=RATE)
    if stock:
        return model, optimizer
    config = overbrim.Config(precision="fp32", quantize=None if kind == "unquantized" else kind)
    return overbrim.prepare(model, optimizer, config)


@torch.no_grad()
def loss_on(model, rows):
    """Not in eval mode, where bitsandbytes repacks a CPU's weights for inference, for good."""
    losses = [model.train()(input_ids=ids, labels=ids).loss for ids in rows.split(4)]
    return torch.stack(losses).mean().item()


def exported_losses(name, model, rows):
    """Return the losses of the adapter in peft with bitsandbytes, and of the merged model."""
    with tempfile.TemporaryDirectory() as folder:
        adapter, merged = Path(folder, "adapter"), Path(folder, "merged")
        overbrim.export(adapter, model)
        overbrim.export(merged, model, merge=True)
        return (
            loss_on(peft.PeftModel.from_pretrained(with_bitsandbytes(name), adapter), rows),
            loss_on(AutoModelForCausalLM.from_pretrained(merged).to(DEVICE), rows),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=FORMATS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    training, held_out = sequences(options.model)
    for kind in options.formats:
        model, optimizer = build(options.model, kind)
        print(f"{kind}: {loss_on(model, held_out):.4f} before", flush=True)
        for ids in training[: options.steps, None]:
            model(input_ids=ids, labels=ids).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(f"{kind}: {loss_on(model, held_out):.4f} after {options.steps} steps", flush=True)
        if kind == "nf4":
            adapter, merged = exported_losses(options.model, model, held_out)
            print(f"{kind}: {adapter:.4f} in stock peft, {merged:.4f} merged", flush=True)


if __name__ == "__main__":
    main()
