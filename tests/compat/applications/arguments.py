"""The flags that the programs share, with a plugin behind one of them."""

import argparse

from colossalai.booster import Booster
from colossalai.booster.plugin import (
    GeminiPlugin,
    HybridParallelPlugin,
    LowLevelZeroPlugin,
    TorchDDPPlugin,
    TorchFSDPPlugin,
)

MAX_NORM = 0.5


def parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--plugin", default="gemini")
    parser.add_argument("--precision", default="bf16", choices=["fp32", "fp16", "bf16"])
    parser.add_argument("--offload", action="store_true")
    parser.add_argument("--save", required=True)
    parser.add_argument("--load")
    return parser


def make_booster(args):
    zero = {"precision": args.precision, "initial_scale": 2**5, "max_norm": MAX_NORM}
    mixed_precision = None
    if args.plugin == "gemini":
        plugin = GeminiPlugin(
            **zero,
            offload_optim_frac=float(args.offload),
            offload_param_frac=float(args.offload),
            min_chunk_size_m=0.002,
            search_range_m=0.001,
            hidden_dim=16,
            strict_ddp_mode=True,
            enable_gradient_accumulation=True,
            enable_fused_normalization=True,
        )
    elif args.plugin == "gemini_auto":
        plugin = GeminiPlugin(**zero, placement_policy="auto", enable_flash_attention=True)
    elif args.plugin in ("zero1", "zero2"):
        plugin = LowLevelZeroPlugin(int(args.plugin[-1]), **zero, cpu_offload=args.offload)
    elif args.plugin.startswith("hybrid"):
        plugin = HybridParallelPlugin(
            tp_size=1,
            pp_size=1,
            zero_stage=int(args.plugin[-1]),
            **zero,
            cpu_offload=args.offload,
            microbatch_size=1,
            enable_all_optimization=True,
        )
    else:
        plugin = {"ddp": TorchDDPPlugin, "fsdp": TorchFSDPPlugin}[args.plugin]()
        mixed_precision = None if args.precision == "fp32" else args.precision
    return Booster(plugin=plugin, mixed_precision=mixed_precision)


def step(booster, optimizer):
    if isinstance(booster.plugin, TorchDDPPlugin | TorchFSDPPlugin):
        optimizer.clip_grad_by_norm(MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
