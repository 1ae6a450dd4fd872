"""The operators of published decoders, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from compilations import counted
from onnx_models import model_of, node, onnxruntime_session, relative_error
from typed_nodes import TypedCall

import narrowcast as nc

GENERATOR = np.random.default_rng(0)
HEADS, GROUPS, SIZE = 4, 2, 16


def normal(*shape):
    return GENERATOR.normal(size=shape).astype(np.float32)


def octets(*shape):
    return GENERATOR.integers(0, 256, shape).astype(np.uint8)


def angles(count=SIZE // 2):
    turns = normal(12, count)
    return np.cos(turns), np.sin(turns)


def fused(op, *inputs, **attributes):
    return TypedCall(f"com.microsoft.{op}", *inputs, **attributes)


def grouped(ends, length, past, total=None, *, packed=False, rest=(), outputs=3, **attributes):
    """`ends` has each sequence's tokens after the step, and `past` is the cache's length."""
    batch, total = len(ends), total or max(ends)
    new = [normal(batch, length, count * SIZE) for count in (HEADS, GROUPS, GROUPS)]
    new = [np.concatenate(new, 2), None, None] if packed else new
    cache = [None, None] if past is None else normal(2, batch, GROUPS, past, SIZE)
    inputs = *new, *cache, np.int32(ends) - 1, np.int32(total), *rest
    attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "outputs": outputs}
    return fused("GroupQueryAttention", *inputs, **attributes)


def rotating(*arguments, count=SIZE // 2, ids=None, **attributes):
    return grouped(*arguments, rest=(*angles(count), ids), do_rotary=1, **attributes)


def rotary(shape, ids, count, **attributes):
    inputs = normal(*shape), np.int64(ids), *angles(count)
    return fused("RotaryEmbedding", *inputs, **attributes)


def gathered(table, indices, scales, zero_points=None, **attributes):
    inputs = table, np.int64(indices), scales, zero_points
    return fused("GatherBlockQuantized", *inputs, fixed=(0, 2, 3), block_size=16, **attributes)


def nibbles(*shape, dtype=ml_dtypes.int4):
    return (octets(*shape) % 16).view(dtype)


NOTHING = (None,) * 3
NODES = {
    "prompt": grouped([5, 5], 5, None),
    "prompt, empty past": rotating([5], 5, 0),
    "prompt into a buffer": rotating([5, 5], 5, 9),
    "step": rotating([6], 1, 5),
    "step, ragged": rotating([6, 3], 1, 5),
    "step in a buffer": rotating([6, 3], 1, 9, scale=0.4),
    "step in a buffer, with its capacity as the total": rotating([6], 1, 9, 9),
    "chunk": rotating([7], 3, 4),
    "chunk in a buffer": rotating([7], 3, 9),
    "packed": rotating([7], 3, 4, packed=True),
    "interleaved": rotating([7], 3, 4, rotary_interleaved=1),
    "position ids": rotating([6, 3], 1, 5, ids=np.int64([[9], [1]])),
    "position ids of a prompt": rotating([3, 3], 3, 0, ids=np.int64([[4, 9, 1], [2, 0, 7]])),
    "window": grouped([7], 3, 4, local_window_size=2),
    "window, ragged": grouped([6, 3], 1, 9, local_window_size=4),
    "softcap": grouped([5], 5, 0, softcap=0.7),
    "softcap and bias": grouped([5], 5, 0, rest=(*NOTHING, normal(1, 1, 5, 5)), softcap=0.7),
    "bias": grouped([6, 3], 1, 9, rest=(*NOTHING, normal(2, HEADS, 1, 6))),
    "sinks": grouped([7], 3, 4, rest=(*NOTHING, None, normal(HEADS))),
    "smooth softmax": grouped([7], 3, 4, smooth_softmax=1),
    "bidirectional": grouped([7], 3, 4, causal=0),
    "scores": grouped([7], 3, 4, rest=(*NOTHING, normal(1, 1, 3, 7)), qk_output=1, outputs=4),
    "weights": grouped([7], 3, 4, qk_output=2, outputs=4),
    "long prompt": grouped([257], 257, 0),
    "long chunk in a buffer": grouped(
        [262], 258, 270, 265, rest=(*NOTHING, normal(1, 1, 258, 265))
    ),
    "rotary": rotary((2, 3, 32), [[4, 9, 1], [2, 0, 7]], 4),
    "rotary from an offset": rotary((2, 3, 32), [5], 4, interleaved=1),
    "rotary of heads": rotary((1, 2, 3, 8), [[4, 9, 1]], 4),
    "rotary, in part": rotary((1, 3, 32), [[4, 9, 1]], 4, num_heads=2, rotary_embedding_dim=8),
    "table of int4": gathered(nibbles(9, 40), [[1, -1], [8, 0]], normal(9, 3)),
    "table of uint4": gathered(
        nibbles(9, 32, dtype=ml_dtypes.uint4), [3], normal(9, 2), nibbles(9, 2, dtype="uint4")
    ),
    "table, by columns": gathered(
        nibbles(32, 5), [4, 1], normal(2, 5), gather_axis=1, quantize_axis=0
    ),
    "table, along its blocks": gathered(
        nibbles(40, 6), [39, 1, 17], normal(3, 6), nibbles(3, 6), quantize_axis=0
    ),
    "table of packed bytes": gathered(octets(9, 24), [[2, 7]], normal(9, 3), octets(9, 2)),
    "table of 2 bits": gathered(octets(9, 8), [2, 7], normal(9, 2), bits=2),
    "table of 8 bits": gathered(octets(9, 32), [2, 7], normal(9, 2), bits=8),
    "table, out of range": gathered(nibbles(9, 32), [9, 2, -10], normal(9, 2)),
}


def defined(call, results):
    """The results, with zeros for the rows of a cache that lie past their sequence's tokens."""
    if not call.label.startswith("GroupQueryAttention"):
        return results
    is_token = np.arange(results[1].shape[2])[:, None] <= call.feeds["x5"].reshape(-1, 1, 1, 1)
    return [results[0], *(np.where(is_token, x, 0) for x in results[1:3]), *results[3:]]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.thorough] * ("long" in x)) for x in NODES]
)
def test_like_onnxruntime(name):
    call = NODES[name]
    for actual, expected in zip(
        *(defined(call, x) for x in (call.run(), call.expected())), strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", ["step", "step, ragged", "table of packed bytes"])
def test_compiled(name):
    for actual, expected in zip(NODES[name].run("cpu"), NODES[name].run(), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.thorough
def test_long_prompts_share_a_program():
    inputs = {"x": ("float32", [1, "length", 3 * SIZE]), "last": ("int32", [1])}
    heads = {"domain": "com.microsoft", "num_heads": 1, "kv_num_heads": 1}
    nodes = [
        node("Shape", "x", "length", start=1, end=2),
        node("Cast", "length", "total", to=onnx.TensorProto.INT32),
        node("GroupQueryAttention", "x     last total", "y", **heads),
    ]
    proto = model_of(nodes, inputs)
    proto.opset_import.add(domain="com.microsoft", version=1)
    model = nc.onnx.load(proto)
    with counted() as compiled:
        for length in range(300, 310):
            y = model(feeds := {"x": normal(1, length, 3 * SIZE), "last": np.int32([length - 1])})
    assert len(compiled) == 2
    assert_same_bits(y["y"], nc.onnx.load(proto)(feeds)["y"])


def test_part_of_each_head_is_rotated(monkeypatch):
    monkeypatch.setitem(globals(), "SIZE", 32)
    call = rotating([7], 3, 4, count=8)
    assert_close(call.run()[0], call.expected()[0])


@pytest.mark.parametrize(
    ("call", "counts", "ends"),
    [
        (rotating([5, 2], 5, 0), [5, 2], [5, 2]),
        (
            grouped([6, 3], 3, 9, 9, rest=(*angles(), *[None] * 7, np.int32([3, 1])), do_rotary=1),
            [3, 1],
            [6, 3],
        ),
    ],
    ids=["prompt", "chunk"],
)
def test_padding_changes_no_real_token(call, counts, ends):
    actual, expected = call.run(), call.expected()
    for at, (count, end) in enumerate(zip(counts, ends, strict=True)):
        assert_close(actual[0][at, :count], expected[0][at, :count])
        for ours, theirs in zip(actual[1:], expected[1:], strict=True):
            assert_close(ours[at, :, :end], theirs[at, :, :end])


def shared(length, earlier, beams=None, mask=None, bias=None):
    """`MultiHeadAttention` on a buffer of 9 positions, for 2 searches of 2 beams."""
    beams = np.zeros((4, 1, 9), np.int32) if beams is None else beams
    new, cache = normal(3, 4, length, 2 * SIZE), normal(2, 4, 2, 9, SIZE)
    inputs = *new, None, mask, bias, *cache, np.int32([earlier]), beams
    return fused("MultiHeadAttention", *inputs, num_heads=2, unidirectional=1, outputs=3)


def in_shared_buffers(call, pasts):
    """onnxruntime's results, with each present bound to the memory of its past."""
    session = onnxruntime_session(call.proto)
    binding, feeds = session.io_binding(), {name: x.copy() for name, x in call.feeds.items()}
    for name, x in feeds.items():
        binding.bind_input(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("y0")
    for name, past in zip(("y1", "y2"), map(feeds.get, pasts), strict=True):
        binding.bind_output(name, "cpu", 0, past.dtype, past.shape, past.ctypes.data)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    ("call", "pasts"),
    [
        (rotating([6, 6], 1, 9), ("x3", "x4")),
        (shared(1, 5), ("x6", "x7")),
        (shared(1, 5, np.int32(octets(2, 2, 9) % 2)), ("x6", "x7")),
        (shared(1, 5, bias=normal(1, 2, 1, 6)), ("x6", "x7")),
        (shared(1, 5, mask=np.int32([[0, 1, 1, 0, 1, 1]] * 4)), ("x6", "x7")),
        (shared(6, 0), ("x6", "x7")),
    ],
    ids=["grouped", "step", "beams", "bias", "mask", "prompt"],
)
def test_shared_buffers(call, pasts):
    (output, *caches), (expected, *buffers) = call.run(), in_shared_buffers(call, pasts)
    assert_close(output, expected)
    for cache, buffer in zip(caches, buffers, strict=True):
        assert_close(cache, buffer)


def test_norms_of_queries_and_keys():
    """onnxruntime's CPU provider has none, so it is given heads that are normalized already."""
    gains = normal(2, SIZE)
    ours = grouped([7], 3, 4, rest=(*[None] * 7, *gains), qk_norm_epsilon=0.1, k_norm_epsilon=0.3)
    plain = grouped([7], 3, 4)
    plain.feeds = {name: ours.feeds[name] for name in plain.feeds}
    for name, gain, epsilon in zip(("x0", "x1"), gains, (0.1, 0.3), strict=True):
        x = plain.feeds[name].reshape(3, -1, SIZE)
        normalized = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(epsilon)) * gain
        plain.feeds[name] = normalized.reshape(1, 3, -1)
    assert_close(ours.run()[0], plain.expected()[0])


def test_what_a_buffer_holds_past_its_tokens_is_never_read():
    call = grouped([6, 3], 1, 9, 9)
    (expected, *_) = call.run()
    for name in ("x3", "x4"):
        call.feeds[name][0, :, 5:] = call.feeds[name][1, :, 2:] = np.nan
    assert_same_bits(call.run()[0], expected)


@pytest.mark.parametrize("name", ["step", "step in a buffer", "rotary", "table of int4"])
def test_in_a_narrow_format(name):
    call = NODES[name]
    ours, theirs = defined(call, call.run(fmt="bf16")), defined(call, call.expected())
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same_bits(actual, actual.astype(ml_dtypes.bfloat16).astype(np.float32))
        assert 0 < relative_error(actual, expected) < 0.01


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (grouped([10, 3], 1, 9, 9), IndexError, "seqlens_k"),
        (grouped([0, 3], 1, 9), IndexError, "seqlens_k"),
        (grouped([2], 3, 9, 9), IndexError, "seqlens_k"),
        (grouped([4], 1, 5, 6), IndexError, "single growing sequence"),
        (grouped([9], 1, 5), ValueError, "total_sequence_length from 1 to 6; got 9"),
        (shared(2, 8), IndexError, "past_sequence_length"),
        (shared(1, 5, np.full((2, 2, 9), 2, np.int32)), IndexError, "index 2"),
        (rotating([13], 1, 12), IndexError, "index 12 is out of range"),
        (rotary((1, 1, 8), [[-1]], 4), IndexError, "positions from 0 up"),
        (grouped([6], 1, 5, do_rotary=1), ValueError, "cos_cache"),
        (grouped([6], 1, 5, k_quant_type="PER_TENSOR"), NotImplementedError, "k_quant_type"),
        (grouped([6], 1, 5, sliding_window_cache=1), NotImplementedError, "sliding_window_cache"),
        (gathered(nibbles(9, 32), [0], normal(9, 3)), ValueError, r"scales of shape \(9, 2\)"),
        (gathered(octets(9, 24), [0], normal(9, 3), octets(9, 1)), ValueError, "2 bytes"),
    ],
)
def test_refused(call, error, message):
    with pytest.raises(error, match=message):
        call.run()


@pytest.mark.parametrize("level", range(5))
@pytest.mark.parametrize(
    ("bits", "size", "zero_points", "dtype"),
    [
        (4, 32, None, "f4"),
        (4, 16, octets(6, 5), "f4"),
        (4, 128, None, "f2"),
        (4, 256, None, "f4"),
        (4, 32, normal(6, 5), "f4"),
        (8, 32, None, "f4"),
        (8, 64, octets(6, 3), "f4"),
        (2, 32, None, "f4"),
        (2, 16, None, "f4"),
    ],
)
def test_accuracy_levels(bits, size, zero_points, dtype, level):
    """Rounding to int8 moves a result by about 5e-3."""
    blocks = -(-150 // size)
    scales = (normal(6, blocks) / 2**bits).astype(dtype)
    inputs = normal(3, 150).astype(dtype), octets(6, blocks, size * bits // 8), scales, zero_points
    sizes = {"K": 150, "N": 6, "bits": bits, "block_size": size, "accuracy_level": level}
    call = fused("MatMulNBits", *inputs, fixed=(1, 2, 3), **sizes).with_constants()
    assert relative_error(*call.run(), *call.expected()) < (1e-3 if dtype == "f2" else 1e-5)
