"""TRL's weight sync, and the older loop around ``merge_adapter``, into a mock of vLLM."""

import copy
import itertools
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

import overbrim
from tests.support import mixtures, published
from tests.support.quantized import wide_llama, with_lora
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, adamw, on_ranks, place, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
EXACT = {"rtol": 0, "atol": 0}


class Sampler:
    """Takes each tensor as vLLM's loaders do: by its address, and by halves."""

    def __init__(self):
        self.weights = {}

    def load_weights(self, pairs):
        for name, tensor in pairs:
            assert tensor.device.type == torch.device(device()).type and tensor.data_ptr()
            own = self.weights[name] = torch.empty(
                tensor.shape, dtype=tensor.dtype, device=device()
            )
            half = len(tensor) // 2
            for start, length in ((0, half), (half, len(tensor) - half)):
                own.narrow(0, start, length).copy_(tensor.narrow(0, start, length))


def trl_sync(model, sampler, *, mode, adapter_folder=None):
    """Run TRL's own ``sync_weights``, on an object that never started vLLM."""
    from trl.distributed import DistributedBackend
    from trl.generation.vllm_generation import VLLMGeneration

    accelerator = SimpleNamespace(
        state=SimpleNamespace(deepspeed_plugin=None),
        device=torch.device(device()),
        is_main_process=place()[0] == 0,
        wait_for_everyone=dist.barrier if dist.is_initialized() else lambda: None,
    )
    llm, client, generation = mock.Mock(), mock.Mock(), object.__new__(VLLMGeneration)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    runner.model = sampler
    runner.reload_weights = lambda weights_iterator, **_: sampler.load_weights(weights_iterator)
    client.update_named_params = lambda _, pairs: sampler.load_weights(pairs)
    client.load_lora_adapter = lambda _, folder: sampler.weights.update(
        load_file(f"{folder}/adapter_model.safetensors")
    )
    vars(generation).update(
        {"model": model, "accelerator": accelerator, "_dist": DistributedBackend(accelerator)},
        **{"mode": mode, "llm": llm, "vllm_client": client, "enable_sleep_mode": False},
        **{"lora_sync": bool(adapter_folder), "_lora_dir": adapter_folder, "_lora_version": 0},
        **{"_adapter_name": "default", "_weight_metadata": None},
    )
    generation.sync_weights()


def from_rank_0(tensor):
    if dist.is_initialized():
        tensor = tensor if place()[0] == 0 else torch.empty_like(tensor)
        dist.broadcast(tensor, 0)
    return tensor


def merging_sync(model, sampler):
    model.merge_adapter()
    for name, param in model.named_parameters():
        if "lora_" not in name:
            sampler.load_weights([(name, from_rank_0(param.data))])
    model.unmerge_adapter()


SYNCS = {
    "colocate": partial(trl_sync, mode="colocate"),
    "server": partial(trl_sync, mode="server"),
    "merging": merging_sync,
}


def received(sync, model):
    sync(model, sampler := Sampler())
    return sampler.weights


def full():
    return wide_llama(hidden_size=16, intermediate_size=24, num_hidden_layers=1)


def lora():
    return with_lora(full(), target_modules=["q_proj", "up_proj", "embed_tokens"], lora_alpha=2)


def experts():
    return mixtures.adapted(partial(mixtures.qwen, num_hidden_layers=1, num_experts=4))


def half(build):
    """Return a bf16 base with fp32 adapters, as peft makes them."""
    model = build()
    for name, param in model.named_parameters():
        param.data = param.data if "lora_" in name else param.data.bfloat16()
    return model


def step(model, optimizer):
    ids = torch.arange(3, 11, device=device())[None] + place()[0]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def check(build, way, options):
    """A run that syncs straight after a step, beside one whose plain copy syncs in its place."""
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        model = build()
        runs.append(prepare(model, adamw(model), **options))
        step(*runs[-1])
        if len(runs) == 1:
            found = received(SYNCS[way], model)
    (model, _), (control, _) = runs
    plain = copy.deepcopy(control)
    assert_close(found, received(SYNCS[way], plain), **EXACT)
    assert found or (way == "server" and place()[0] > 0)
    # peft's merge and unmerge leave rounding errors in a dense weight.
    slots = overbrim.engine.engine_of(control, "").all_slots()
    dense = {s.name: plain.get_parameter(s.name) for s in slots if not s.chunk.quantized}
    control.load_state_dict(dense, strict=False)
    for run in runs:
        step(*run)
    assert_close(*(dict(copy.deepcopy(m).named_parameters()) for m in (model, control)), **EXACT)


BF16, NF4 = {"precision": "bf16"}, {"quantize": "nf4"}
CASES = {
    "full, host": (1, full, "colocate", PLANS["host-resident"]),
    "full, disk": (2, full, "server", ALL_ON_DISK | BF16),
    "lora": (1, partial(half, lora), "colocate", BF16),
    "lora, merged": (2, lora, "merging", STREAMED | BF16),
    "experts, merged": (1, experts, "merging", STREAMED | mixtures.IN_PIECES),
    "nf4 experts": (2, experts, "server", NF4 | mixtures.IN_PIECES),
    "nf4, merged": (2, partial(half, lora), "merging", NF4 | ALL_ON_DISK | BF16),
}


@pytest.mark.parametrize("case", CASES)
def test_a_sampler_gets_current_weights_and_training_goes_on(ranks, case):
    count, *arguments = CASES[case]
    on_ranks(ranks, count, check, *arguments)


def test_a_checkpoint_that_is_already_quantized(tmp_path):
    folder = published.save_quantized(tmp_path, "mxfp4")
    check(lambda: mixtures.adapted(lambda: overbrim.from_pretrained(folder)), "merging", BF16)


def check_adapter_files(folder):
    torch.manual_seed(0)
    model = with_lora(full())
    step(*prepare(model, adamw(model), **NF4 | STREAMED | BF16))
    sync = partial(trl_sync, mode="server", adapter_folder=str(folder))
    found, plain = received(sync, model), copy.deepcopy(model)
    assert_close(found, received(sync, plain), **EXACT)
    return len(found)


def test_a_server_that_takes_the_adapter_alone(ranks, tmp_path):
    assert ranks(2).run(check_adapter_files, tmp_path) == [6, 0]


@contextmanager
def peak_bytes():
    """Yield a list, which gets the most bytes that the block added to the device at one time."""
    found = []
    if torch.cuda.is_available():
        torch.ones(8, 8, device="cuda").matmul(
            torch.ones(8, 8, device="cuda")
        )  # cuBLAS's workspace
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield found
        found.append(torch.cuda.max_memory_allocated() - before)
        return
    with torch.profiler.profile(profile_memory=True) as profile:
        yield found
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    events.sort(key=lambda each: each.start_ns())
    found.append(max(itertools.accumulate(each.nbytes() for each in events)))


@pytest.mark.parametrize(
    ("way", "options"), [("colocate", STREAMED | BF16), ("merging", STREAMED), ("merging", NF4)]
)
def test_few_tensors_are_whole_at_a_time(way, options):
    """Of 14 matrices. A merge takes the base, the change and the sum, beside the last one sent."""
    width = 256
    base = wide_llama(hidden_size=width, intermediate_size=width, num_key_value_heads=2)
    model = with_lora(base, target_modules=["q_proj", "k_proj", "v_proj", "up_proj"])
    prepare(model, chunk_size=1024, **options)
    sampler = SimpleNamespace(load_weights=lambda pairs: [tensor.sum() for _, tensor in pairs])
    with peak_bytes() as peak:
        SYNCS[way](model, sampler)
    assert 1 <= peak[0] / (4 * width**2) < 6
