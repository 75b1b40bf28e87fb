"""Tiny models from transformers, as training cases."""

import torch
import transformers as hf

from tests.support.training_cases import Case, device

VOCAB = 53
_WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_DECODER = _WIDTHS | {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCAB}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokens(generator, length=6):
    return torch.randint(3, VOCAB, (2, length), generator=generator).to(device())


def language_loss(model, generator, step, rank):
    ids = tokens(generator, 5 + rank)
    return model(input_ids=ids, labels=ids).loss


def _image_loss(model, generator, step, rank):
    pixels = torch.randn(4, 3, 16, 16, generator=generator).to(device())
    return model(pixel_values=pixels, labels=torch.tensor([0, 1, 1, 0], device=device())).loss


def _speech_loss(model, generator, step, rank):
    features = torch.randn(2, 8, 12, generator=generator).to(device())
    return model(input_features=features, labels=tokens(generator)).loss


def llama(**changes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER | changes))


def _recomputing_llama():
    model = llama(use_cache=False)
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model


def gpt2(**changes):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": VOCAB}
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | quiet | ends | changes))


def _bert():
    config = hf.BertConfig(**_WIDTHS, **_NO_DROPOUT, num_attention_heads=2, vocab_size=VOCAB)
    return hf.BertForMaskedLM(config)


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(**sizes, vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


def _vit():
    sizes = {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    return hf.ViTForImageClassification(hf.ViTConfig(**_WIDTHS, **_NO_DROPOUT, **sizes))


def _whisper():
    sides = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
    }
    ends = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 6, "vocab_size": VOCAB}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sides, **ends, **sizes))


def _mixtral():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER, **experts))


def _resnet():
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic"
    )
    return hf.ResNetForImageClassification(config)


MODELS = {
    name: Case(name, "", build, loss)
    for name, build, loss in [
        ("llama", llama, language_loss),
        ("llama_recomputed", _recomputing_llama, language_loss),
        ("gpt2", gpt2, language_loss),
        ("bert", _bert, language_loss),
        ("t5", _t5, language_loss),
        ("vit", _vit, _image_loss),
        ("whisper", _whisper, _speech_loss),
        ("mixtral", _mixtral, language_loss),
        ("resnet", _resnet, _image_loss),
    ]
}
