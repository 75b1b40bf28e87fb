"""Batches of images on a pretend GPU that the model's state would fill."""

import copy

import pytest
import torch
import transformers

import overbrim
from tests.support.image_models import tiny_flux, tiny_flux_batch
from tests.support.metered import on_cpu, small_gpu

pytestmark = on_cpu


def vit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=16, image_size=32, patch_size=4, **sizes)
    return transformers.ViTModel(config, add_pooling_layer=False)


@pytest.mark.parametrize(
    ("build", "batches"),
    [
        (vit, lambda: [{"pixel_values": torch.randn(6, 3, 32, 32)}] * 2),
        # The inputs' elements grow by a third, and the activations by far more.
        (lambda: tiny_flux(num_layers=4), lambda: map(tiny_flux_batch, (16, 320))),
    ],
    ids=["a first batch", "a larger image"],
)
def test_state_makes_room_for_images(build, batches):
    plain = build()
    model, capacity = copy.deepcopy(plain), 4 * sum(p.nbytes for p in plain.parameters())
    plain_optimizer, optimizer = (
        torch.optim.AdamW(each.parameters(), lr=1e-4, eps=1e-3) for each in (plain, model)
    )
    with small_gpu(capacity) as allocator:
        config = overbrim.Config(device_memory=capacity, precision="fp32")
        _, optimizer = overbrim.prepare(model, optimizer, config)
        for batch in batches():
            with allocator:
                model(**batch)[0].sin().mean().backward()
            plain(**batch)[0].sin().mean().backward()
            for each in (optimizer, plain_optimizer):
                each.step()
                each.zero_grad()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert not allocator.failures
