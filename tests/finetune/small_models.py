"""Causal and image-and-text architectures of Transformers, built small and with their towers."""

import copy

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.support.architectures import CAUSAL_KINDS, small_settings

KINDS = list(dict.fromkeys([*CAUSAL_KINDS, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]))
_TOWER_SIZES = {
    32: "out_hidden_size text_hidden_size projector_hidden_size projection_dim codebook_dim "
    "base_channels codebook_size num_embeddings latent_channels projection_intermediate_size "
    "decoder_hidden_size decoder_intermediate_size output_dim moe_hidden_size share_expert_dim "
    "projection_hidden_dim downsample_hidden_size",
    4: "encoder_attention_heads",
    2: "depth encoder_layers decoder_num_layers",
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_TEXT = dict.fromkeys(("glm46v", "glm4v", "glm_ocr", "glmga", "cosmos3_edge", "hy_v4_vl"), _MROPE)
_TEXT |= dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "paddleocr_vl", "qwen2_5_omni_thinker"), _MROPE)
_TEXT |= dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _INDEXER)
_TEXT |= {
    f"inkling2{end}": {"unpadded_vocab_size": 96} for end in ("", "_text", "_loop", "_loop_text")
}
_TEXT |= {
    "big_bird": {"attention_type": "original_full"},
    "bailing_hybrid": {"num_expert_group": 1, "linear_head_dim": 8, "num_experts_per_token": 2},
    "cohere_compass": {
        "rope_parameters": dict.fromkeys(["full_attention"], _MROPE["rope_parameters"]),
        "logit_scale": 0.5,
    },
    "deepseek_ocr2": _SPARSE | {"num_experts_per_tok": 2},
    "ernie4_5_vl_moe": {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]}}
    | {"moe_intermediate_size": [32, 16]},
    "glm4v_moe": {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}},
    "glm5_next": {"qk_rope_head_dim": 0, "linear_head_dim": 8, "linear_num_heads": 4},
    "hunyuan_vl": {"head_dim": 8, "rope_parameters": _ROPE | {"mrope_section": [1, 1, 1, 1]}},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mistral4": {"qk_head_dim": 16, "head_dim": 16},
    "step3p7": _SPARSE | {"sliding_window": 8},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "mamba_dt_rank": 4}
    | {"attention_hidden_size": 64, "attention_head_dim": 16},
}
_CLIP = {"model_type": "clip_vision_model", "hidden_size": 64, "num_attention_heads": 4}
_WHOLE = {
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7"}
    | {"spatial_target_layers": [1], "vision_config": _CLIP},
    "apertus1p5": {"image_token_offset": 32, "audio_token_offset": 64},
}


def _shrink_towers(settings):
    for size, names in _TOWER_SIZES.items():
        settings |= {name: size for name in names.split() if type(settings.get(name)) is int}
    if isinstance(settings.get("vision_feature_layer"), list):
        settings["vision_feature_layer"] = [1] * len(settings["vision_feature_layer"])
    for value in settings.values():
        if isinstance(value, dict):
            _shrink_towers(value)


def build(kind):
    """Return the model in fp32. It raises whatever Transformers does at these sizes."""
    settings = small_settings(kind, 4) | _WHOLE.get(kind, {})
    multimodal = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if multimodal:
        _shrink_towers(settings)
    text = settings.get("text_config") or settings
    text |= copy.deepcopy(_TEXT.get(kind, {}))
    text |= {"is_decoder": True} if text.get("is_decoder") is False else {}
    # Or the few layers would all be dense, and the experts would go untested.
    if text.get("first_k_dense_replace"):
        text["first_k_dense_replace"] = 1
    auto = hf.AutoModelForImageTextToText if multimodal else hf.AutoModelForCausalLM
    config = hf.CONFIG_MAPPING[kind].from_dict(settings)
    with torch.device("meta"):
        assert (numel := auto.from_config(config).num_parameters()) < 2e8, f"{numel} parameters"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for param in model.parameters():  # So that no weight is zero, and a small leak shows.
        if param.is_floating_point():
            param.data += 0.05 * torch.randn_like(param)
    return model
