"""Adapters on a pretrained Llama, whose base may have four bits."""

import colossalai
import torch
from colossalai.cluster import DistCoordinator
from colossalai.lazy import LazyInitContext
from colossalai.nn.optimizer import HybridAdam
from colossalai.quantization import BnbQuantizationConfig
from colossalai.utils import get_current_device, set_seed
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from tests.compat.applications import arguments, llama

BATCH, LR = 8, 1e-2


def lora_config():
    set_seed(1)
    return LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj", "up_proj"])


def main(argv=None):
    parser = arguments.parser()
    parser.add_argument("--pretrained", required=True)
    parser.add_argument("--four-bits", action="store_true")
    args = parser.parse_args(argv)
    booster, quantization = arguments.make_booster(args), None
    loader = booster.plugin.prepare_dataloader(llama.dataset(DistCoordinator().world_size), BATCH)
    if args.four_bits:
        quantization = BnbQuantizationConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    with LazyInitContext():
        model = AutoModelForCausalLM.from_pretrained(args.pretrained).train()
    model = booster.enable_lora(model, args.load, lora_config(), quantization)
    optimizer = HybridAdam(model.parameters(), LR, eps=1e-2)
    model, optimizer, *_ = booster.boost(model, optimizer)
    for tokens in loader:
        tokens = tokens.to(get_current_device())
        booster.backward(model(input_ids=tokens, labels=tokens).loss, optimizer)
        arguments.step(booster, optimizer)
    booster.save_lora_as_pretrained(model, args.save, use_safetensors=args.offload)


if __name__ == "__main__":
    colossalai.launch_from_torch()
    main()
