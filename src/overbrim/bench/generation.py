"""Times ``generate()``, alone or in turn with training steps."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overbrim.bench.contenders import Contender
from overbrim.bench.machine import Stopwatch, bench_device, synchronized_time
from overbrim.bench.measure import Tell, built_contender, forward_backward
from overbrim.bench.models import Batch, random_prompts, training_batches
from overbrim.bench.workloads import Sampling, Workload

# A stock sampler's calls are slow, and it has no plan to settle.
_PEER_WARMUP_CALLS, _PEER_TIMED_CALLS = 1, 2


class StepTimer:
    """Times steps that follow each other without a gap, and the ``generate()`` call in each.

    Tokens are timed by an event at the start of each forward of the Transformers model. So the
    call gets no streamer or stopping criterion, and no synchronization between its tokens.
    """

    def __init__(self, model: Any, sampling: Sampling, warmup: int, tell: Tell) -> None:
        self._new_tokens, self._warmup, self._tell = sampling.new_tokens, warmup, tell
        self._forwards: Stopwatch | None = None  # Set only during a call.
        self._call: dict[str, float] = {}
        self._steps: list[dict[str, float]] = []
        self._watch(model.get_base_model() if hasattr(model, "get_base_model") else model)
        self._step_started = synchronized_time()

    def _watch(self, model: Any) -> None:
        if model.generation_config.cache_implementation != "static":
            model.register_forward_pre_hook(self._mark_forward)
            return
        # Transformers would compile a hook into its decode step. It calls this method just before.
        prepare_inputs = model.prepare_inputs_for_generation

        @functools.wraps(prepare_inputs)
        def marked(*args: Any, **kwargs: Any) -> Any:
            self._mark_forward()
            return prepare_inputs(*args, **kwargs)

        model.prepare_inputs_for_generation = marked

    def _mark_forward(self, *_: Any) -> None:
        if self._forwards is not None:
            self._forwards.record_event()

    def time_call(self, generate: Callable[..., Tensor], **arguments: Any) -> Tensor:
        """Return ``generate(**arguments)``, and keep its figures for the current step."""
        started = synchronized_time()
        forwards = self._forwards = Stopwatch(bench_device())
        forwards.record_event()
        tokens = generate(**arguments)
        seconds = synchronized_time() - started
        self._forwards = None
        laps, count = forwards.lap_seconds(), tokens.shape[1] - arguments["input_ids"].shape[1]
        if count != self._new_tokens or len(laps) < count:
            raise RuntimeError(
                f"generate() made {count} tokens in {len(laps)} forwards, not {self._new_tokens}."
            )
        # The prefill gives the first token, and a decode step each of the others. The last step
        # has no event at its end, which keeps the call's clean-up out of the decoding figure.
        decode_laps = count - 2
        self._call = {
            "generate_seconds": seconds,
            "generate_ms_per_token": 1000 * seconds / count,
            "first_token_seconds": sum(laps[:-decode_laps]),
            "decode_ms_per_token": 1000 * sum(laps[-decode_laps:]) / decode_laps,
        }
        return tokens

    def end_step(self, *, trained: bool) -> None:
        """Tell the figures of all steps so far. All time outside ``generate()`` is training."""
        ended = synchronized_time()
        seconds = ended - self._step_started
        step = {"warmup": len(self._steps) < self._warmup, "step_seconds": seconds, **self._call}
        if trained:
            step["train_seconds"] = seconds - self._call.get("generate_seconds", 0.0)
        self._steps.append(step)
        self._step_started, self._call = ended, {}
        self._tell({"steps": self._steps})


def measure_generation(name: str, workload: Workload, warmup: int, steps: int, tell: Tell) -> None:
    """Run steps that train, unless the contender has no optimizer, and then generate."""
    assert workload.sampling is not None
    with built_contender(name, workload, tell) as contender:
        model: Any = contender.model
        trains = contender.optimizer is not None
        if not trains:
            warmup, steps = _PEER_WARMUP_CALLS, min(steps, _PEER_TIMED_CALLS)
        batches = training_batches(workload, bench_device(), contender.packs_sequences)
        arguments = _generate_arguments(workload.sampling, workload.shape.vocabulary)
        timer, losses = StepTimer(model, workload.sampling, warmup, tell), []
        for step in range(1, warmup + steps + 1):
            if trains:
                losses.append(_train_step(contender, batches, collect_garbage=step == warmup))
            if name != "training-only":
                timer.time_call(model.generate, **arguments)
            timer.end_step(trained=trains)
        if trains:
            tell({"losses": [float(loss) for loss in losses]})


def _generate_arguments(sampling: Sampling, vocabulary: int) -> dict[str, Any]:
    """Return left-padded prompts, and options that sample from the whole vocabulary."""
    width = sampling.prompt_len
    prompts = random_prompts(vocabulary, sampling.rows, width - width // 4, width)
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in prompts]).to(bench_device())
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != 0).long(),
        "pad_token_id": 0,
        "min_new_tokens": sampling.new_tokens,
        "max_new_tokens": sampling.new_tokens,
        "do_sample": True,
        "top_k": 0,
        "use_cache": True,
    }


def _train_step(contender: Contender, batches: list[Batch], *, collect_garbage: bool) -> Tensor:
    losses = [forward_backward(contender, batch, len(batches)) for batch in batches]
    contender.clip_gradients()
    if collect_garbage:  # Before step(), or the update would run behind it, in no timed step.
        gc.collect()
    contender.update()
    return torch.stack(losses).sum()
