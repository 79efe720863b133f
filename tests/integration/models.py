"""Small models from transformers, with random weights. Each builder gives a model and its keyword arguments."""

import torch
import transformers as hf

VOCABULARY = 131
_ENCODER = {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 1, "num_attention_heads": 4}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "use_cache": False}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _tokens(length=12):
    return torch.randint(3, VOCABULARY, (2, length))


def _text():
    tokens = _tokens()
    mask = torch.ones_like(tokens)
    mask[1, 9:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def _images(side):
    return {"pixel_values": torch.randn(4, 3, side, side), "labels": torch.tensor([0, 3, 1, 4])}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER | {"num_hidden_layers": 2})), _text()


def qwen2():
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**_DECODER, attn_implementation="eager")), _text()


def mistral():
    return hf.MistralForCausalLM(hf.MistralConfig(**_DECODER, sliding_window=5)), _text()


def gemma2():
    config = hf.Gemma2Config(**_DECODER, head_dim=8, sliding_window=5, attn_implementation="eager")
    return hf.Gemma2ForCausalLM(config), _text()


def mixtral():
    config = hf.MixtralConfig(**_DECODER, num_local_experts=4, experts_implementation="batched_mm")
    return hf.MixtralForCausalLM(config), _text()


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 4}
    config = hf.GPT2Config(**sizes, **_SPECIAL_TOKENS, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model, _text()


def bert():
    config = hf.BertConfig(**_ENCODER, vocab_size=VOCABULARY, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return hf.BertForMaskedLM(config), _text()


def t5():
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 72, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config), _text() | {"labels": _tokens(7)}


def vit():
    config = hf.ViTConfig(**_ENCODER, image_size=16, patch_size=4, num_labels=5)
    return hf.ViTForImageClassification(config), _images(16)


def whisper():
    sizes = {"vocab_size": VOCABULARY, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 10}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 72}
    config = hf.WhisperConfig(**sizes, **_SPECIAL_TOKENS, decoder_start_token_id=1, use_cache=False)
    # In training, layer drop breaks the graph on a random number.
    model = hf.WhisperForConditionalGeneration(config).eval()
    return model, {"input_features": torch.randn(2, 8, 20), "labels": _tokens(7)}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=5)
    return hf.ResNetForImageClassification(config), _images(32)


def convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5}
    return hf.ConvNextForImageClassification(hf.ConvNextConfig(**sizes, layer_scale_init_value=0.5)), _images(32)


def swin():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
    return hf.SwinForImageClassification(hf.SwinConfig(**sizes, drop_path_rate=0, num_labels=5)), _images(16)
