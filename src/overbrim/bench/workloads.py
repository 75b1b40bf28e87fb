"""The workloads: models with random weights, and how each is trained."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from overbrim.errors import InvalidInput

CLIP_NORM = 1.0
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
Baseline = Literal[
    "ceiling",
    "fused-ceiling",
    "pytorch",
    "peft",
    "one-sequence",
    "bitsandbytes",
    "unsloth",
    "training-only",
]


@dataclass(frozen=True)
class Shape:
    """A Transformers model type or "flux", and the fields of its config that are set."""

    model_type: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, model_type: str, sizes: tuple[int, ...], **fields: Any) -> Shape:
        """``sizes`` are the hidden size, MLP size, layers, heads, KV heads and vocabulary."""
        return cls(model_type, dict(zip(_SIZES, sizes, strict=True)) | fields)

    def with_fields(self, **fields: Any) -> Shape:
        return replace(self, fields=self.fields | fields)

    @property
    def vocabulary(self) -> int:
        return self.fields["vocab_size"]

    @property
    def is_flux(self) -> bool:
        return self.model_type == "flux"

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.fields


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The ``generate()`` call that a workload makes once a step."""

    rows: int = 32
    prompt_len: int = 256
    new_tokens: int = 128
    # TRL's GRPOTrainer makes the call, with so many rows a prompt. None: the bench's own loop does.
    grpo_generations: int | None = None
    peers: tuple[str, ...] = ()  # Contenders that make the same call, and do not train.


@dataclass(frozen=True, kw_only=True)
class Workload:
    shape: Shape
    baseline: Baseline | None = "ceiling"
    moments: Literal["fp32", "int8"] = "fp32"
    muon: bool = False  # Overbrim steps the blocks' matrices with Muon, and the rest with AdamW.
    batch_size: int = 4
    seq_len: int = 2048
    text_len: int = 0  # So many of a Flux row's tokens are its prompt, and the rest its image.
    micro_batches: int = 1
    record_len: int | None = None  # Each row is packed with sequences of this length.
    recompute: bool = True  # in contenders that cannot choose for themselves
    lr: float = 1e-5
    lora_rank: int | None = None  # The base is frozen, under adapters of this rank.
    quantize: Literal["nf4", "mxfp4"] | None = None  # the frozen base's format
    # The spread of the experts' popularity; 0 routes evenly. None keeps the stock initialization.
    router_skew: float | None = None
    sampling: Sampling | None = None
    host_cap_bytes: int | None = None
    gpu_cap_bytes: int | None = None
    # Only a workload with a budget for the CPU's device tier can run without a GPU.
    cpu_cap_bytes: int | None = None

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len * self.micro_batches

    @property
    def uses_trl(self) -> bool:
        return self.sampling is not None and self.sampling.grpo_generations is not None


def _grpo(base: Workload, sampling: Sampling, micro_batches: int) -> Workload:
    """Return a workload whose steps train on the rows that they sample."""
    return replace(
        base,
        baseline=None,
        sampling=sampling,
        batch_size=sampling.rows // micro_batches,
        micro_batches=micro_batches,
        seq_len=sampling.prompt_len + sampling.new_tokens,
        lr=1e-6,  # TRL's default.
    )


_LARGE = {
    "fits": Workload(
        shape=Shape.of("llama", (2048, 5632, 22, 32, 4, 32000)),
        baseline="pytorch",
        batch_size=8,
        recompute=False,
    ),
    "small-gpu": Workload(
        shape=Shape.of("llama", (4096, 11008, 24, 32, 32, 32000)), gpu_cap_bytes=24 << 30
    ),
    "overflow": Workload(shape=Shape.of("llama", (4096, 14336, 32, 32, 8, 128256))),
    "capacity": Workload(shape=Shape.of("llama", (5120, 13824, 40, 40, 40, 32000))),
}

_CONTEXT = replace(_LARGE["overflow"], baseline=None, batch_size=1)

# 16 of Qwen3-30B-A3B's 48 layers.
_MOE = Workload(
    shape=Shape.of(
        "qwen3_moe",
        (2048, 6144, 16, 32, 4, 151936),
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    baseline="fused-ceiling",
    micro_batches=4,
)
# All its activations fit, and Unsloth is faster when it keeps them.
_MOE_LORA = Workload(shape=_MOE.shape, baseline="unsloth", lr=1e-4, lora_rank=16, recompute=False)
_MOE_QLORA = replace(_MOE_LORA, baseline=None, gpu_cap_bytes=24 << 30)

# FLUX.1-dev.
_FLUX = Shape(
    "flux",
    {
        "num_layers": 19,
        "num_single_layers": 38,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "axes_dims_rope": (16, 56, 56),
        "in_channels": 64,
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 768,
        "guidance_embeds": True,
    },
)

_STOCK_SAMPLERS = ("stock", "static-cache")
_GENERATE = replace(_LARGE["overflow"], baseline=None, sampling=Sampling(peers=_STOCK_SAMPLERS))

_TINY_SAMPLING = Sampling(rows=4, prompt_len=16, new_tokens=6)
_TINY = Workload(
    shape=Shape.of("llama", (128, 256, 4, 4, 2, 512)),
    batch_size=2,
    seq_len=64,
    micro_batches=2,
    lr=1e-3,
    cpu_cap_bytes=8 << 20,
)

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
        shape=Shape.of("llama", (6144, 16384, 44, 48, 48, 32000)), baseline=None, moments="int8"
    ),
    "qlora-70b": Workload(
        shape=Shape.of("llama", (8192, 28672, 80, 64, 8, 128256)),
        baseline="bitsandbytes",
        lr=1e-4,
        lora_rank=16,
        quantize="nf4",
        host_cap_bytes=56 << 30,  # With the process itself, under 60 GiB.
        gpu_cap_bytes=24 << 30,
    ),
    "lora": replace(_MOE_LORA, shape=_LARGE["overflow"].shape),
    "flux-lora": Workload(
        shape=_FLUX,
        baseline="peft",
        batch_size=1,
        seq_len=4096 + 512,
        text_len=512,
        recompute=False,  # With the whole card, stock peft keeps all its activations.
        lr=1e-3,
        lora_rank=16,
        gpu_cap_bytes=16 << 30,
    ),
    "moe": _MOE,
    "moe-128k": replace(_MOE, micro_batches=16),
    "moe-lora": _MOE_LORA,
    "moe-lora-skewed": replace(_MOE_LORA, router_skew=0.4),
    "moe-qlora-30b": replace(
        _MOE_QLORA, shape=_MOE.shape.with_fields(num_hidden_layers=48), quantize="nf4"
    ),
    "oss-120b": replace(
        _MOE_QLORA,
        shape=Shape.of(
            "gpt_oss", (2880, 2880, 36, 64, 8, 201088), num_local_experts=128, num_experts_per_tok=4
        ),
        quantize="mxfp4",
        host_cap_bytes=76 << 30,  # With the process itself, under 80 GiB.
    ),
    "hybrid": Workload(
        shape=Shape.of("qwen3_5_text", (4096, 12288, 8, 16, 4, 248320), head_dim=256)
    ),
    "generate": _GENERATE,
    "generate-lora": replace(_GENERATE, lr=1e-4, lora_rank=16),
    "generate-small-gpu": replace(
        _LARGE["small-gpu"], baseline="training-only", sampling=Sampling()
    ),
    "grpo": _grpo(_LARGE["overflow"], Sampling(grpo_generations=8), micro_batches=4),
    "grpo-1k": _grpo(
        _LARGE["overflow"], Sampling(grpo_generations=8, new_tokens=1024), micro_batches=4
    ),
    "tiny": _TINY,
    "tiny-generate": replace(
        _TINY, baseline="training-only", sampling=replace(_TINY_SAMPLING, peers=_STOCK_SAMPLERS)
    ),
    "tiny-grpo": _grpo(_TINY, replace(_TINY_SAMPLING, grpo_generations=2), micro_batches=2),
    "tiny-lora": replace(_TINY, baseline="peft", lora_rank=4, recompute=False),
    "tiny-flux-lora": replace(
        _TINY,
        shape=_FLUX.with_fields(
            num_layers=2,
            num_single_layers=4,
            num_attention_heads=4,
            attention_head_dim=32,
            axes_dims_rope=(8, 12, 12),
            joint_attention_dim=32,
            pooled_projection_dim=16,
        ),
        baseline="peft",
        seq_len=64 + 8,
        text_len=8,
        recompute=False,
        lora_rank=4,
    ),
    "tiny-moe-lora": replace(
        _TINY,
        shape=Shape.of(
            "qwen3_moe",
            (128, 256, 2, 4, 2, 512),
            moe_intermediate_size=64,
            num_experts=8,
            num_experts_per_tok=2,
        ),
        baseline="pytorch",
        lora_rank=4,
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
