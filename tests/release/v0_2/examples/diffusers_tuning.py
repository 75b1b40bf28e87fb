"""Tune a small diffusion model, with a moving average of its weights.

python examples/diffusers_tuning.py OUTPUT [MODEL]        (or: accelerate launch ...)

MODEL is a folder or Hub name of a UNet2DModel, such as google/ddpm-cifar10-32. Without it a tiny
one starts from scratch. The images are stripes, made on the fly.
"""

import sys

import torch
from diffusers import DDPMScheduler, UNet2DModel

import overbrim
from overbrim.integrations.accelerate import Accelerator
from overbrim.integrations.diffusers import EMAModel

STEPS = 20


def tiny() -> UNet2DModel:
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    with overbrim.lazy_init():
        return UNet2DModel(sample_size=8, **blocks, **sizes)


def stripes(count: int, config) -> torch.Tensor:
    side = config.sample_size
    rows = torch.randn(count, config.in_channels, side, 1).sign()
    return rows.expand(-1, -1, -1, side)


def main(output: str, name: str | None = None) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(accelerator.process_index)
    unet = (overbrim.from_pretrained(name) if name else tiny()).train()
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-4 if name else 1e-2)
    unet, optimizer = accelerator.prepare(unet, optimizer)
    average, schedule = EMAModel(unet.parameters(), decay=0.99), DDPMScheduler()

    for step in range(STEPS):
        images = stripes(8, unet.config).to(accelerator.device)
        noise = torch.randn_like(images)
        times = torch.randint(schedule.config.num_train_timesteps, (8,), device=images.device)
        predicted = unet(schedule.add_noise(images, noise, times), times).sample
        accelerator.backward(loss := (predicted - noise).square().mean())
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
        accelerator.print(f"step {step + 1}: loss {loss.item():.3f}")

    average.copy_to(unet.parameters())
    overbrim.export(output, unet)  # UNet2DModel.from_pretrained loads it.


if __name__ == "__main__":
    main(*sys.argv[1:])
