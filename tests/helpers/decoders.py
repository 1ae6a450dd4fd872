"""A decoder of the published form that is small enough for any test."""

import runpy

import numpy as np
import tools
from paths import ROOT

VOCABULARY, LAYERS, GROUPS, SIZE = 40, 2, 2, 16
CACHE = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


def small_decoder(four_bits=False):
    tools.module("safetensors")
    script = runpy.run_path(str(ROOT / "scripts" / "export_decoder.py"))
    generator, width = np.random.default_rng(0), 4 * SIZE
    matrices = {"self_attn.q": (width, width), "self_attn.o": (width, width)}
    matrices |= dict.fromkeys(("self_attn.k", "self_attn.v"), (GROUPS * SIZE, width))
    matrices |= {"mlp.gate": (96, width), "mlp.up": (96, width), "mlp.down": (width, 96)}
    shapes = {f"{name}_proj": shape for name, shape in matrices.items()}
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shapes = {f"layers.{at}.{name}": x for at in range(LAYERS) for name, x in shapes.items()}
    shapes |= {"embed_tokens": (VOCABULARY, width), "norm": (width,)}
    weights = {
        f"model.{name}.weight": np.float32(generator.normal(len(shape) == 1, 0.2, shape))
        for name, shape in shapes.items()
    }
    config = {"num_attention_heads": 4, "num_key_value_heads": GROUPS, "hidden_size": width}
    config |= {"num_hidden_layers": LAYERS, "max_position_embeddings": 128}
    proto = script["Llama"](config | {"rms_norm_eps": 1e-5, "rope_theta": 1e4}, weights).model()
    if four_bits:
        tools.module("onnxruntime.quantization.matmul_nbits_quantizer")
    return script["in_four_bits"](proto) if four_bits else proto


def first_feeds(tokens):
    tokens = np.array(tokens)
    empty = np.zeros((len(tokens), GROUPS, 0, SIZE), np.float32)
    cache = {f"past_key_values.{name}": empty for name in CACHE}
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)} | cache


def next_feeds(tokens, outputs):
    """One more token for each sequence, after the step that gave these outputs."""
    cache = {f"past_key_values.{name}": outputs[f"present.{name}"] for name in CACHE}
    mask = np.ones((len(tokens), outputs["present.0.key"].shape[2] + 1), np.int64)
    return {"input_ids": np.array(tokens)[:, None], "attention_mask": mask} | cache
