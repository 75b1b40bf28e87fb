"""The workloads: Llama shapes with random weights, and how each is trained."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from overbrim.errors import InvalidInput


@dataclass(frozen=True)
class Shape:
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    shape: Shape
    baseline: Literal["ceiling", "pytorch", "one-sequence", "bitsandbytes"] | None = "ceiling"
    moments: Literal["fp32", "int8"] = "fp32"
    muon: bool = False  # Overbrim steps the blocks' matrices with Muon, and the rest with AdamW.
    batch_size: int = 4
    seq_len: int = 2048
    micro_batches: int = 1
    record_len: int | None = None  # Each row is packed with sequences of this length.
    recompute: bool = True  # in contenders that cannot choose for themselves
    lr: float = 1e-5
    qlora_rank: int | None = None  # The base is frozen in NF4, under adapters of this rank.
    host_cap_bytes: int | None = None
    gpu_cap_bytes: int | None = None
    # Only a workload with a budget for the CPU's device tier can run without a GPU.
    cpu_cap_bytes: int | None = None

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len * self.micro_batches

    @property
    def flops_per_step(self) -> int:
        """The FLOPs of a full fine-tune's matmuls and causal attention, with no recomputation."""
        shape, seen = self.shape, self.record_len or self.seq_len
        projected = 2 * shape.hidden * (shape.heads + shape.kv_heads) // shape.heads
        width = shape.layers * (projected + 3 * shape.mlp + seen) + shape.vocabulary
        return 6 * self.tokens_per_step * shape.hidden * width


_LARGE = {
    "fits": Workload(
        shape=Shape(2048, 5632, 22, 32, 4, 32000), baseline="pytorch", batch_size=8, recompute=False
    ),
    "small-gpu": Workload(shape=Shape(4096, 11008, 24, 32, 32, 32000), gpu_cap_bytes=24 << 30),
    "overflow": Workload(shape=Shape(4096, 14336, 32, 32, 8, 128256)),
    "capacity": Workload(shape=Shape(5120, 13824, 40, 40, 40, 32000)),
}

_CONTEXT = replace(_LARGE["overflow"], baseline=None, batch_size=1)

WORKLOADS = {
    **_LARGE,
    **{f"{name}-32k": replace(each, micro_batches=4) for name, each in _LARGE.items()},
    **{f"{name}-128k": replace(each, micro_batches=16) for name, each in _LARGE.items()},
    "overflow-32k-muon": replace(_LARGE["overflow"], micro_batches=4, muon=True),
    "packed": replace(
        _LARGE["fits"], baseline="one-sequence", batch_size=1, seq_len=16384, record_len=512
    ),
    "context-64k": replace(_CONTEXT, seq_len=1 << 16),
    "context-64k-small-gpu": replace(_CONTEXT, seq_len=1 << 16, gpu_cap_bytes=24 << 30),
    "context-128k": replace(_CONTEXT, seq_len=1 << 17),
    "context-256k-int8": replace(_CONTEXT, seq_len=1 << 18, moments="int8"),
    # Its bf16 weights and gradients alone overflow an H100, so it has no ceiling.
    "capacity-int8": Workload(
        shape=Shape(6144, 16384, 44, 48, 48, 32000), baseline=None, moments="int8"
    ),
    "qlora-70b": Workload(
        shape=Shape(8192, 28672, 80, 64, 8, 128256),
        baseline="bitsandbytes",
        lr=1e-4,
        qlora_rank=16,
        host_cap_bytes=56 << 30,  # With the process itself, under 60 GiB.
        gpu_cap_bytes=24 << 30,
    ),
    "tiny": Workload(
        shape=Shape(128, 256, 4, 4, 2, 512),
        batch_size=2,
        seq_len=64,
        micro_batches=2,
        lr=1e-3,
        cpu_cap_bytes=8 << 20,
    ),
}


def find_workload(name: str, *, has_gpu: bool) -> Workload:
    if name not in WORKLOADS:
        raise InvalidInput(f"There is no workload {name!r}. Choose from: {', '.join(WORKLOADS)}.")
    if not has_gpu and WORKLOADS[name].cpu_cap_bytes is None:
        raise InvalidInput(
            f"The workload {name!r} needs a CUDA GPU, and torch finds none. 'tiny' runs on a CPU."
        )
    return WORKLOADS[name]
