"""Image and video models with few blocks of their published widths, and a batch for each."""

import diffusers
import torch
import transformers
from torch import zeros


def flux(**sizes):
    return diffusers.FluxTransformer2DModel(**{"num_layers": 2, "num_single_layers": 2} | sizes)


def flux_batch(image_tokens=4096, text_tokens=512, channels=64, text_width=4096, pooled_width=768):
    return {
        "hidden_states": torch.randn(1, image_tokens, channels),
        "encoder_hidden_states": torch.randn(1, text_tokens, text_width),
        "pooled_projections": torch.randn(1, pooled_width),
        "timestep": torch.rand(1),
        "img_ids": torch.rand(image_tokens, 3),
        "txt_ids": zeros(text_tokens, 3),
    }


def tiny_flux(**sizes):
    torch.manual_seed(0)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    return flux(in_channels=4, joint_attention_dim=256, pooled_projection_dim=12, **heads | sizes)


def tiny_flux_batch(image_tokens):
    return flux_batch(image_tokens, 16, channels=4, text_width=256, pooled_width=12)


def _denoising(latents, text, **others):
    batch = {"hidden_states": zeros(latents), "encoder_hidden_states": zeros(text)}
    return batch | {"timestep": zeros(latents[0])} | others


def _classifying(*shape):
    return {"pixel_values": zeros(shape), "labels": zeros(shape[0]).long()}


def _captioning(images, tokens, image_token, **others):
    ids = torch.ones(images, tokens + 50, dtype=torch.long)
    ids[:, :tokens] = image_token
    return {"input_ids": ids, "labels": ids, **others}


def _qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    text = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 12, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 4, "hidden_size": 1536}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"use_cache": False}, vision_config=vision
    )
    batch = _captioning(1, 4096, config.image_token_id, pixel_values=zeros(16384, 1176))
    batch["mm_token_type_ids"] = (batch["input_ids"] > 1).int()
    batch["image_grid_thw"] = torch.tensor([[1, 128, 128]])
    return lambda: transformers.Qwen2VLForConditionalGeneration(config), batch


def _gemma3():
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    vision |= {
        "num_hidden_layers": 4,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    }
    text = {"num_hidden_layers": 2, "vocab_size": 32000, "use_cache": False}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, image_token_index=7)
    batch = _captioning(4, 256, 7, pixel_values=zeros(4, 3, 896, 896))
    batch["token_type_ids"] = (batch["input_ids"] > 1).long()
    return lambda: transformers.Gemma3ForConditionalGeneration(config), batch


# Each gives a function that builds the model, and a batch.
IMAGE_MODELS = {
    "flux": lambda: (flux, flux_batch()),
    "sd3": lambda: (
        lambda: diffusers.SD3Transformer2DModel(num_layers=3),
        _denoising((2, 16, 128, 128), (2, 333, 4096), pooled_projections=zeros(2, 2048)),
    ),
    "wan": lambda: (
        lambda: diffusers.WanTransformer3DModel(num_layers=2),
        _denoising((1, 16, 9, 60, 104), (1, 512, 4096)),
    ),
    "cogvideox": lambda: (
        lambda: diffusers.CogVideoXTransformer3DModel(num_layers=2),
        _denoising((1, 13, 16, 60, 90), (1, 226, 4096)),
    ),
    "cogvideox with a linear stem": lambda: (
        lambda: diffusers.CogVideoXTransformer3DModel(
            num_layers=2, patch_size_t=2, use_rotary_positional_embeddings=True
        ),
        _denoising((1, 12, 16, 60, 90), (1, 226, 4096)),
    ),
    "unet": lambda: (
        lambda: diffusers.UNet2DConditionModel(cross_attention_dim=768, layers_per_block=1),
        {"sample": zeros(8, 4, 64, 64), "timestep": zeros(8)}
        | {"encoder_hidden_states": zeros(8, 77, 768)},
    ),
    "vit": lambda: (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=3)),
        _classifying(128, 3, 224, 224),
    ),
    "convnext": lambda: (
        lambda: transformers.ConvNextForImageClassification(transformers.ConvNextConfig()),
        _classifying(128, 3, 224, 224),
    ),
    "qwen2-vl": _qwen2_vl,
    "gemma3": _gemma3,
}
