"""A lazily built Llama, with accumulation under ``no_sync``, sharded saves and a resume."""

from contextlib import nullcontext

import colossalai
import torch
from colossalai.accelerator import get_accelerator
from colossalai.cluster import DistCoordinator
from colossalai.lazy import LazyInitContext
from colossalai.logging import get_dist_logger
from colossalai.nn.lr_scheduler import CosineAnnealingWarmupLR
from colossalai.nn.optimizer import HybridAdam
from colossalai.pipeline.stage_manager import PipelineStageManager
from colossalai.utils import set_seed
from transformers import LlamaConfig, LlamaForCausalLM

from tests.compat.applications import arguments

BATCH, ACCUMULATION, STEPS, LR = 2, 2, 4, 1e-2


def build():
    set_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    return LlamaForCausalLM(config)


def dataset(ranks):
    shape = STEPS * ACCUMULATION * BATCH * ranks, 8
    return torch.randint(32, shape, generator=torch.Generator().manual_seed(1))


def main(argv=None):
    args = arguments.parser().parse_args(argv)
    booster, device = arguments.make_booster(args), get_accelerator().get_current_device()
    stages: PipelineStageManager | None = getattr(booster.plugin, "stage_manager", None)
    assert stages is None
    loader = booster.plugin.prepare_dataloader(dataset(DistCoordinator().world_size), BATCH)
    with LazyInitContext(default_device="cpu"):
        model = build()
    if args.plugin.startswith("zero"):
        model.gradient_checkpointing_enable()
    optimizer = HybridAdam(model.parameters(), LR, eps=1e-2, weight_decay=0.1, adamw_mode=True)
    scheduler = CosineAnnealingWarmupLR(optimizer, STEPS, warmup_steps=1, eta_min=0.1 * LR)
    torch.set_default_dtype(torch.float16 if args.precision == "fp16" else torch.bfloat16)
    model, optimizer, _, loader, scheduler = booster.boost(
        model, optimizer, dataloader=loader, lr_scheduler=scheduler
    )
    torch.set_default_dtype(torch.float32)
    if args.load:
        booster.load_model(model, f"{args.load}/model", low_cpu_mem_mode=False, num_threads=2)
        booster.load_optimizer(optimizer, f"{args.load}/optimizer")
        booster.load_lr_scheduler(scheduler, f"{args.load}/scheduler")

    first = scheduler.last_epoch * ACCUMULATION
    for number, tokens in enumerate(list(loader)[first : first + len(loader) // 2], start=1):
        last, tokens = number % ACCUMULATION == 0, tokens.to(device)
        with nullcontext() if last else booster.no_sync(model, optimizer):
            booster.backward(model(tokens, labels=tokens).loss / ACCUMULATION, optimizer)
        if last:
            arguments.step(booster, optimizer)
            scheduler.step()
    sharded = {"shard": True, "size_per_shard": 0.008}
    booster.save_model(model, f"{args.save}/model", **sharded, use_safetensors=args.offload)
    booster.save_optimizer(optimizer, f"{args.save}/optimizer", **sharded, use_async=args.offload)
    booster.save_lr_scheduler(scheduler, f"{args.save}/scheduler")
    get_dist_logger().info(f"Saved step {scheduler.last_epoch}", ranks=[0])


if __name__ == "__main__":
    colossalai.launch_from_torch()
    main()
