"""onnxruntime's own operators, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from typed_nodes import TypedCall

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.normal(size=shape).astype(np.float32)


def integers(limit, *shape, dtype=np.int32):
    return GENERATOR.integers(0, limit, shape).astype(dtype)


def fused(op, *inputs, **attributes):
    return TypedCall(f"com.microsoft.{op}", *inputs, **attributes)


def attention(*rest, columns=24, **attributes):
    inputs = normal(2, 5, 6), normal(6, columns) / 3, normal(columns), *rest
    return fused("Attention", *inputs, num_heads=2, **attributes)


def heads(*rest, keys=(2, 5, 8), queries=5, **attributes):
    inputs = normal(2, queries, 8), normal(*keys), normal(*keys), *rest
    return fused("MultiHeadAttention", *inputs, num_heads=2, **attributes)


def embedding(*rest, segments=True, **attributes):
    ids, table = (integers(2, 2, 5), normal(2, 8)) if segments else (None, None)
    tables = normal(20, 8), normal(9, 8), table, normal(8), normal(8)
    return fused("EmbedLayerNormalization", integers(20, 2, 5), ids, *tables, *rest, **attributes)


def packed_product(bits, depth, zero_points=None, bias=None):
    blocks = -(-depth // 16)
    weights = integers(256, 5, blocks, 2 * bits, dtype=np.uint8)
    inputs = normal(2, 3, depth), weights, normal(5 * blocks) / 2**bits, zero_points, None, bias
    return fused("MatMulNBits", *inputs, K=depth, N=5, bits=bits, block_size=16)


FLAGS = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
NODES = {
    "product": fused("FusedMatMul", normal(2, 3, 4), normal(4, 5), alpha=0.3),
    "product, transposed": fused("FusedMatMul", normal(2, 4, 3), normal(5, 4), transA=1, transB=1),
    "product, batches moved": fused(
        "FusedMatMul",
        normal(3, 2, 6, 4),
        normal(5, 2, 6, 4),
        transBatchA=1,
        transBatchB=1,
        transB=1,
    ),
    "product of a vector": fused("FusedMatMul", normal(4), normal(4, 5), transA=1),
    "gelu": fused("Gelu", normal(3, 40)),
    "gelu with bias": fused("BiasGelu", normal(3, 40), normal(40)),
    "fast gelu": fused("FastGelu", normal(3, 40)),
    "fast gelu with bias": fused("FastGelu", normal(3, 40), normal(40)),
    "quick gelu": fused("QuickGelu", normal(3, 40)),
    "quick gelu with alpha": fused("QuickGelu", normal(3, 40), alpha=1.0),
    "simplified norm": TypedCall(
        "SimplifiedLayerNormalization", normal(2, 3, 8), normal(3, 8), axis=1, outputs=2
    ),
    "skip norm": fused("SkipLayerNormalization", normal(2, 3, 8), normal(3, 8), normal(8)),
    "skip norm, in full": fused(
        "SkipLayerNormalization", *normal(2, 2, 3, 8), *normal(3, 8), epsilon=0.1, outputs=4
    ),
    "skip simplified norm": fused(
        "SkipSimplifiedLayerNormalization", *normal(2, 2, 3, 8), *normal(2, 8), outputs=4
    ),
    "embedding": embedding(FLAGS, outputs=3),
    "embedding, no segments or mask": embedding(segments=False, outputs=2),
    "embedding with positions": embedding(FLAGS, integers(9, 1, 5), epsilon=0.1, outputs=2),
    "attention": attention(),
    "attention, lengths": attention(np.int32([3, 5])),
    "attention, ends and starts": attention(np.int32([4, 5, 1, 2])),
    "attention, flags": attention(FLAGS, mask_filter_value=-1.0, scale=0.2),
    "attention, flags for each query": attention(integers(2, 2, 5, 5) | np.eye(5, dtype="i4")),
    "attention, causal": attention(FLAGS, unidirectional=1),
    "attention, past": attention(None, normal(2, 2, 2, 3, 4), unidirectional=1, outputs=2),
    "attention, bias": attention(FLAGS, None, normal(1, 2, 5, 5)),
    "attention, wider values": attention(columns=28, qkv_hidden_sizes=[8, 8, 12]),
    "heads": heads(normal(24), keys=(2, 7, 8), scale=0.2),
    "heads, flags and bias": heads(None, FLAGS, normal(2, 1, 5, 5), mask_filter_value=-2.0),
    "heads, lengths": heads(None, np.int32([2, 4])),
    "heads, causal": heads(unidirectional=1, outputs=3),
    "heads, cached keys": heads(normal(24), keys=(2, 2, 7, 4)),
    "heads, past": heads(
        normal(24), None, None, *normal(2, 2, 2, 3, 4), unidirectional=1, outputs=3
    ),
    "heads, one step": heads(
        None,
        None,
        None,
        *normal(2, 2, 2, 3, 4),
        keys=(2, 1, 8),
        queries=1,
        unidirectional=1,
        outputs=3,
    ),
    "4 bits": packed_product(4, 32),
    "4 bits, ragged": packed_product(4, 40, integers(256, 10, dtype=np.uint8), normal(5)),
    "4 bits, float zero points": packed_product(4, 32, normal(10) + 8),
    "8 bits": packed_product(8, 32, integers(256, 5, 2, dtype=np.uint8)),
    "2 bits": packed_product(2, 48),
}


@pytest.mark.parametrize("name", NODES)
def test_like_onnxruntime(name, device):
    node = NODES[name]
    for actual, expected in zip(node.run(device), node.expected(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", NODES)
def test_narrow_rounds_once(name, monkeypatch):
    """On operands that bfloat16 holds, the narrow result is the wide one, rounded."""

    def rounded(x):
        return x.astype(ml_dtypes.bfloat16).astype(x.dtype) if x.dtype == np.float32 else x

    node = NODES[name]
    monkeypatch.setattr(node, "feeds", {key: rounded(x) for key, x in node.feeds.items()})
    for actual, wide in zip(node.run(fmt="bf16"), node.run(), strict=True):
        assert_same_bits(actual, rounded(wide))


@pytest.mark.parametrize(
    ("node", "named"),
    [
        (attention(do_rotary=1), "do_rotary"),
        (attention(past_present_share_buffer=1), "past_present_share_buffer"),
        (attention(integers(2, 2, 1, 5, 5)), "mask"),
        (fused("MultiHeadAttention", normal(2, 5, 2, 3, 4), num_heads=2), "packed QKV"),
        (heads(outputs=4), "outputs"),
        (packed_product(3, 32), "bits"),
    ],
)
def test_refused_by_name(node, named):
    with pytest.raises(NotImplementedError, match=named):
        node.run()
