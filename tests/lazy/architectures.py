"""Tiny Transformers models: the class and the config's fields for each."""

import pytest

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _SIZES | _TOKENS | {"num_key_value_heads": 1, "head_dim": 8}
_GPT = _TOKENS | {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2}
_T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
_BART = _TOKENS | {"vocab_size": 64, "d_model": 16, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}
_IMAGE = {"image_size": 16, "patch_size": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}

ARCHITECTURES = {
    "LlamaForCausalLM": _DECODER,
    "MistralForCausalLM": _DECODER,
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 4},
    "Qwen2ForCausalLM": _DECODER | {"tie_word_embeddings": True},
    "Qwen3MoeForCausalLM": _DECODER | _EXPERTS,
    "GptOssForCausalLM": _DECODER | {"num_local_experts": 4},
    "Gemma2ForCausalLM": _DECODER,
    "Gemma3ForCausalLM": _DECODER,
    "Phi3ForCausalLM": _SIZES | _TOKENS,
    "GPTNeoXForCausalLM": _SIZES,
    "OPTForCausalLM": _SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "FalconForCausalLM": _SIZES,
    "BloomForCausalLM": {"vocab_size": 64, "hidden_size": 16, "n_layer": 2, "n_head": 2},
    "GPT2LMHeadModel": _GPT,
    "GPTJForCausalLM": _GPT | {"rotary_dim": 4},
    "MambaForCausalLM": {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2},
    "RwkvForCausalLM": {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2},
    "BertForMaskedLM": _SIZES,
    "RobertaForSequenceClassification": _SIZES,
    "AlbertForMaskedLM": _SIZES | {"embedding_size": 8},
    "ModernBertForMaskedLM": _SIZES | _TOKENS | {"cls_token_id": 1, "sep_token_id": 2},
    "DistilBertForMaskedLM": {
        **{"vocab_size": 64, "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
        "sinusoidal_pos_embds": True,
    },
    "T5ForConditionalGeneration": _T5,
    "BartForConditionalGeneration": _BART,
    "MarianMTModel": _BART,
    "WhisperForConditionalGeneration": _BART | {"max_source_positions": 8},
    "ViTForImageClassification": _SIZES | _IMAGE,
    "SwinModel": _IMAGE | {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
    "ConvNextModel": {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "CLIPModel": {"text_config": _SIZES | _TOKENS, "vision_config": _SIZES | _IMAGE},
    "Wav2Vec2Model": _SIZES | {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4},
}


def build(name, **overrides):
    cls = getattr(pytest.importorskip("transformers"), name)
    return cls(cls.config_class(**ARCHITECTURES[name] | overrides))
