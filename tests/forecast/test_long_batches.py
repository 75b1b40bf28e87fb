"""A long batch's first step is planned from its shape, and later ones from its trace."""

import pytest
import torch
import transformers as hf

import overbrim
from overbrim.engine.init.prepare import engine_of
from overbrim.forecast.machine import PROCESS_BYTES
from tests.activations.test_long_batches import small_tiles
from tests.fusion.small_sizes import fusing_small_losses
from tests.support.metered import on_cpu, small_gpu
from tests.support.quantized import with_lora
from tests.support.training import adamw

LENGTH, VOCAB = 512, 64


def _two_steps(capacity, *, lora):
    """Return the forecast, and each step's offloaded inputs and state on the host, in bytes."""
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 40}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": VOCAB}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, use_cache=False))
    model = with_lora(model) if lora else model
    optimizer, ids = adamw(model), torch.randint(VOCAB, (1, LENGTH))
    batch, steps = {"input_ids": ids, "labels": ids}, []
    config = overbrim.Config(device_memory=capacity, precision="fp32", compile=False)
    with small_gpu(capacity) as gpu, small_tiles(32, always=False), fusing_small_losses(1 << 11):
        forecast = overbrim.plan(model, optimizer, config, example_inputs=batch)
        overbrim.prepare(model, optimizer, config)
        pool = engine_of(model, "a test").tiers.runtime.pinned
        for _ in range(2):
            with gpu:
                model(**batch).loss.backward()
            steps.append((pool.nbytes, overbrim.stats(model).host_bytes))
            optimizer.step()
            optimizer.zero_grad()
        assert gpu.failures == 0
    return forecast, *steps


@on_cpu
def test_the_plan_from_the_shape_lasts_for_one_step():
    forecast, (offloaded_first, _), (offloaded_next, _) = _two_steps(int(4.2 * 2**20), lora=False)
    assert offloaded_first > 0
    assert offloaded_next == forecast.offloaded_blocks == 0


@on_cpu
def test_the_hosts_peak_includes_what_only_the_first_step_offloads():
    forecast, first, second = _two_steps(7 << 20, lora=True)
    assert forecast.peak_host_bytes - PROCESS_BYTES == sum(first) > sum(second)


@on_cpu
def test_the_gpus_peak_leaves_out_room_for_gradients_that_come_later():
    """The embedding's gradient needs the largest buffer, when no activations are left."""
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 12}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 1536}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, use_cache=False))
    optimizer, ids = adamw(model), torch.randint(VOCAB, (1, LENGTH))
    batch, capacity = {"input_ids": ids, "labels": ids}, 3 << 20
    settings = {"state": "host", "weights": "streamed", "activations": "recompute"}
    config = overbrim.Config(device_memory=capacity, precision="fp32", compile=False, **settings)
    with small_gpu(capacity) as gpu, small_tiles(128, always=False), fusing_small_losses(1 << 14):
        forecast = overbrim.plan(model, optimizer, config, example_inputs=batch)
        overbrim.prepare(model, optimizer, config)
        for _ in range(2):
            with gpu:
                model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert forecast.peak_device_bytes == pytest.approx(gpu.highest, rel=0.05)
