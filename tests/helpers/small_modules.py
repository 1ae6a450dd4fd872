"""Small random models of the families that users have, each with a sample."""

import torch
import transformers

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
_TEXT = {**_SIZES, "num_hidden_layers": 2, "vocab_size": 97}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_WHISPER = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}

FAMILIES = {
    "bert": ("BertForMaskedLM", _TEXT),
    "gpt2": (
        "GPT2LMHeadModel",
        {**_TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 97},
    ),
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma3": ("Gemma3ForCausalLM", {**_DECODER, "sliding_window": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            **_TOKENS,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": 4,
            "vocab_size": 97,
        },
    ),
    "vit": (
        "ViTForImageClassification",
        {**_SIZES, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8, "num_labels": 10},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 10},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            **_TOKENS,
            **_WHISPER,
            "d_model": 32,
            "vocab_size": 97,
            "num_mel_bins": 8,
            "max_source_positions": 10,
        },
    ),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4}),
}


def small_model(family):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**settings)).eval()


def sample_for(family, length=9, batch=2):
    random = torch.Generator().manual_seed(length)
    ids = torch.randint(3, 97, (batch, length), generator=random)
    if family in ("vit", "resnet"):
        return {"pixel_values": torch.randn(batch, 3, 32, 32, generator=random)}
    if family == "whisper":
        features = torch.randn(batch, 8, 20, generator=random)
        return {"input_features": features, "decoder_input_ids": ids}
    mask = torch.ones_like(ids)
    mask[1:, -2:] = 0
    decoded = {"decoder_input_ids": ids[:, :5].clone()} if family == "t5" else {}
    return {"input_ids": ids, "attention_mask": mask, **decoded}
