"""The cost model: how long a GPU kernel takes, and from that a module's forward.

All three sources of a ``Profile`` get their times here. The meta run knows every kernel, and calls
``kernel_seconds``. The estimate and the tracer know only the modules' matrices, and call
``forward_seconds``, which assumes a typical number of pointwise kernels around each matmul.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from overbrim.planner.profile.widths import Matmul
from overbrim.planner.rates import Rates

# Backward runs two matmuls for each one of forward: the input's gradient and the weight's.
BACKWARD_RATIO = 2
# Fused attention interleaves its matmuls with a softmax, so it reaches only this share of their
# speed. Each tile of queries also has a fixed cost, as of this many keys. Fitted on an H100.
_ATTENTION_EFFICIENCY, _OVERHEAD_KEYS = 0.73, 450
# The share of their eager time that pointwise kernels take when compiled, and matmuls in fp8.
_COMPILED_POINTWISE_SHARE, _FP8_MATMUL_SHARE = 0.25, 0.62
# Norms, activations and additions for each matmul, each with the traffic of its input and output.
# Meta runs of Llama, Qwen3, GPT-2 and Mixtral layers come to between 4.4 and 7.1.
_POINTWISE_PER_MATMUL = 5
# A grouped matmul reaches this share of a dense one's speed, and each expert's last tile of rows is
# half empty. Fitted on an H100.
_GROUPED_EFFICIENCY, _EMPTY_ROWS = 0.8, 64


class KernelKind(enum.Enum):
    MATMUL = "matmul"
    ATTENTION = "attention"
    POINTWISE = "pointwise"  # also reductions and copies: whatever is bound by memory


class Kernel(NamedTuple):
    kind: KernelKind
    flops: float
    traffic_bytes: float  # reads and writes of GPU memory
    itemsize: int  # of its operands


def attention(queries: int, keys: float, width: int, itemsize: int, *, causal: bool) -> Kernel:
    """Describe fused attention's forward. ``width`` is the number of heads times their size."""
    pairs = queries * (keys + _OVERHEAD_KEYS) / (2 if causal else 1)
    flops = 4 * pairs * width / _ATTENTION_EFFICIENCY
    return Kernel(KernelKind.ATTENTION, flops, 4 * queries * width * itemsize, itemsize)


def grouped_flops(flops: float, rows: float, experts: int) -> float:
    """Return the FLOPs of a dense matmul that takes as long as this grouped one."""
    return flops * (1 + min(experts, rows) * _EMPTY_ROWS / max(rows, 1)) / _GROUPED_EFFICIENCY


@dataclass(frozen=True)
class CostModel:
    """The times of work on one GPU, in code that runs eagerly or compiled, with or without fp8."""

    rates: Rates
    compiled: bool = False
    fp8: bool = False

    def kernel_seconds(self, kernel: Kernel) -> float:
        """Return the time of the kernel's arithmetic, traffic or launch, whichever is longest."""
        rates = self.rates
        seconds = max(
            kernel.flops / rates.flops_per_second(kernel.itemsize),
            kernel.traffic_bytes / rates.device_bytes_per_second,
            rates.launch_seconds,
        )
        if self.compiled and kernel.kind is KernelKind.POINTWISE:
            return seconds * _COMPILED_POINTWISE_SHARE
        if self.fp8 and kernel.kind is KernelKind.MATMUL:
            return seconds * _FP8_MATMUL_SHARE
        return seconds

    def forward_seconds(
        self, matmuls: Iterable[Matmul], rows: int, length: float, itemsize: int
    ) -> float:
        """Return the time of these matmuls and the kernels around them, on ``rows`` tokens.

        ``length`` is that of a sequence, which only attention depends on.
        """
        seconds = 0.0
        for each in matmuls:
            routed_rows = rows * each.uses
            rows_bytes = routed_rows * (each.wide + each.narrow) * itemsize
            traffic_bytes = rows_bytes + each.stacked * each.numel * itemsize
            flops = 2 * routed_rows * each.numel
            if each.stacked > 1:
                flops = grouped_flops(flops, routed_rows, each.stacked)
            pointwise = Kernel(KernelKind.POINTWISE, 0, rows_bytes, itemsize)
            seconds += _POINTWISE_PER_MATMUL * self.kernel_seconds(pointwise)
            kernels = [Kernel(KernelKind.MATMUL, flops, traffic_bytes, itemsize)]
            if (heads := each.after_attention) is not None:
                keys = min(length, heads.most_keys)
                kernels.append(attention(rows, keys, heads.width, itemsize, causal=heads.causal))
            seconds += sum(map(self.kernel_seconds, kernels))
        return seconds
