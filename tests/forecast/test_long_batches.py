"""Forecasts of a long batch, against two steps on a device that counts its memory."""

import pytest
import torch
import transformers as hf

import overbrim
from overbrim.engine.preparation.api import engine_of
from overbrim.forecast.machine import PROCESS_BYTES
from overbrim.placement import Tier
from tests.blocks.test_long_batches import small_tiles
from tests.support.metered import on_cpu, small_gpu
from tests.support.quantized import with_lora
from tests.support.small_sizes import fusing_small_losses
from tests.support.training import adamw

LENGTH, VOCAB = 512, 64


def _llama(layers, vocab=VOCAB):
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": vocab}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, use_cache=False))


def _two_steps(model, capacity, tile=32, loss_numel=1 << 11, **settings):
    """Return the forecast, the device's peak, and each step's inputs and state on the host."""
    optimizer, ids = adamw(model), torch.randint(VOCAB, (1, LENGTH))
    batch, steps = {"input_ids": ids, "labels": ids}, []
    config = overbrim.Config(device_memory=capacity, precision="fp32", compile=False, **settings)
    with (
        small_gpu(capacity) as gpu,
        small_tiles(tile, always=False),
        fusing_small_losses(loss_numel),
    ):
        forecast = overbrim.plan(model, optimizer, config, example_inputs=batch)
        overbrim.prepare(model, optimizer, config)
        engine = engine_of(model, "a test")
        for _ in range(2):
            with gpu:
                model(**batch).loss.backward()
            steps.append(
                (engine.tiers.runtime.pinned.nbytes, engine.migrator.allocated_bytes(Tier.HOST))
            )
            optimizer.step()
            optimizer.zero_grad()
        assert gpu.failures == 0
    return forecast, gpu.highest, *steps


@on_cpu
def test_the_plan_from_the_shape_lasts_for_one_step():
    capacity = int(4.2 * 2**20)
    forecast, _, (offloaded_first, _), (offloaded_next, _) = _two_steps(_llama(40), capacity)
    assert offloaded_first > 0
    assert offloaded_next == forecast.offloaded_blocks == 0


@on_cpu
def test_the_hosts_peak_includes_what_only_the_first_step_offloads():
    forecast, _, first, second = _two_steps(with_lora(_llama(40)), 7 << 20)
    assert forecast.peak_host_bytes - PROCESS_BYTES == sum(first) > sum(second)


@on_cpu
def test_the_gpus_peak_leaves_out_room_for_gradients_that_come_later():
    """The embedding's gradient needs the largest buffer, when no activations are left."""
    settings = {"state": "host", "weights": "streamed", "activations": "recompute"}
    model = _llama(12, vocab=1536)
    forecast, peak_bytes, *_ = _two_steps(model, 3 << 20, tile=128, loss_numel=1 << 14, **settings)
    assert forecast.peak_device_bytes == pytest.approx(peak_bytes, rel=0.05)
