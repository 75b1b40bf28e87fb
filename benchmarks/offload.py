"""What does offloading a Llama's block inputs cost, over recomputation alone?

    python benchmarks/offload.py [--layers 8] [--tokens 8192] [--rounds 5]

It times forward and backward on bf16 weights with the layer shape of Llama 3 8B. The modes take
turns, so that a change of clock speed falls on all alike.
"""

import argparse
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from overbrim.blocks.host import BlockCall, BlockHost
from overbrim.blocks.runner import install_runners
from overbrim.memory.runtime import runtimes
from overbrim.planner.activation_profile import Mode
from overbrim.planner.block_plan import BlockPolicy

GIB = 2**30


def build(layers: int, tokens: int) -> torch.nn.Module:
    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=1024,  # Small, so that the head hides neither time nor memory.
        max_position_embeddings=tokens,
        use_cache=False,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def step(model: torch.nn.Module, ids: torch.Tensor) -> tuple[float, int]:
    """Return the seconds taken, and the peak bytes beside weights and gradients."""
    model.zero_grad(set_to_none=False)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    resting_bytes, start = torch.cuda.memory_allocated(), time.perf_counter()
    model(input_ids=ids, labels=ids).loss.backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - resting_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if min(options.layers, options.tokens, options.rounds) < 1:
        parser.error("--layers, --tokens and --rounds must be positive")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")

    torch.manual_seed(0)
    model = build(options.layers, options.tokens)
    ids = torch.randint(model.config.vocab_size, (1, options.tokens), device="cuda")
    chosen, done = [], []

    class Host(BlockHost):
        chooses_modes = True

        def choose(self, index: int) -> Mode:
            return chosen[-1]

        def observe(self, index: int, call: BlockCall) -> None:
            done.append(call.mode)

    install_runners(model, BlockPolicy(), Host())

    laps = {Mode.RECOMPUTE: [], Mode.OFFLOAD: [], Mode.KEEP: []}
    for _ in range(1 + options.rounds):  # The first round pins memory and picks kernels.
        for mode, results in laps.items():
            chosen.append(mode)
            done.clear()
            results.append(step(model, ids))
            if done != [mode] * options.layers:
                sys.exit(f"Asked for {mode.value}, but the blocks did {done}.")

    print(f"{torch.cuda.get_device_name()}, {options.layers} layers, {options.tokens} tokens")
    seconds = {}
    for mode, results in laps.items():
        times, peaks = zip(*results[1:], strict=True)
        seconds[mode] = statistics.median(times)
        print(
            f"{mode.value:10}{seconds[mode]:.4f} s ({min(times):.4f} to {max(times):.4f}), "
            f"peak {max(peaks) / GIB:.2f} GiB beside weights and gradients"
        )
    print(
        f"pinned host memory: {sum(each.pinned.nbytes for each in runtimes.values()) / GIB:.2f} GiB"
    )
    print(f"offload / recompute: {seconds[Mode.OFFLOAD] / seconds[Mode.RECOMPUTE]:.4f}")


if __name__ == "__main__":
    main()
