"""The Trainer's options that cannot be honoured."""

from __future__ import annotations

from typing import Any

from overbrim.errors import Unsupported
from overbrim.integrations import other_backends

_NO_DDP = "there is no DDP wrapper. Remove it"
_NO_CAST = "that cast would round the trained weights for good. Use bf16=True or fp16=True"
_REFUSED = {
    "place_model_on_device": "Overbrim places the model. Remove it",
    "bf16_full_eval": _NO_CAST,
    "fp16_full_eval": _NO_CAST,
    "auto_find_batch_size": "the plan adapts to the batch, not the batch to it. Remove it",
    "save_on_each_node": "all ranks write one checkpoint. Save to a file system that they share",
    "ddp_bucket_cap_mb": f"{_NO_DDP}; Config.chunk_size is the size of a message",
    "ddp_broadcast_buffers": f"{_NO_DDP}; buffers are shared once, at the start",
    "ddp_static_graph": _NO_DDP,
}


def _refuse(option: str, reason: str) -> None:
    raise Unsupported(f"Overbrim's Trainer does not support {option}: {reason}.")


def check_arguments(args: Any) -> None:
    other_backends.check_options(vars(args))
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            _refuse(name, reason)
    if args.mixed_precision not in ("no", "bf16", "fp16"):
        _refuse(f"mixed_precision={args.mixed_precision}", "choose bf16 or fp16")
    if args.n_gpu > 1:
        _refuse(
            f"{args.n_gpu} GPUs in one process (DataParallel)",
            "launch with torchrun, or choose one with CUDA_VISIBLE_DEVICES",
        )
    if args.enable_jit_checkpoint and args.world_size > 1:
        _refuse(
            "enable_jit_checkpoint on several ranks",
            "they must save together, and each gets the signal at its own time. Use save_steps",
        )
