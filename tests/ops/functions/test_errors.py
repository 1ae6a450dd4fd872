"""A call that is wrong or unsupported raises a narrowcast error that says what was expected."""

import pytest
from ops.functions.calls import X, Y, function_of

import narrowcast as nc

ERRORS = {
    "np.sum(x, where=y)": "expected bools",
    "np.sum(x[0], where=y > 0)": "mask that stretches",
    "np.sum(x, initial=y)": "one number as initial",
    "np.max(x, where=y > 0)": "no identity",
    "np.var(x, ddof=1, correction=1)": "got both",
    "np.var(x, dtype=int)": "expected floats",
    "np.average(x, 1, y[0, 0])": "expected weights",
    "np.argmax(x[:0])": "got none",
    "np.argmax(x, (0, 1))": "an integer as an axis",
    "np.diff(x, -1)": "order of 0 or more",
    "np.linalg.norm(x, 1)": "one or two axes",
    "np.linalg.norm(x[0], 2)": "singular values",
    "np.linalg.norm(x[0], 3)": "as a matrix norm",
    "np.linalg.norm(x[0, 0], 'fro')": "order of a vector norm",
    "np.sort(x, kind='bubble')": "kind must be",
    "np.searchsorted(x, y)": "a vector to search",
    "np.searchsorted(x[0, 0], y, 'middle')": "side must be",
    "np.interp(x, y[0, 0], y[0, :, 0])": "vectors of one size",
    "np.interp(x, y[0, 0], y[0, 0], period=1)": "'period'",
    "np.dot(x, y)": "equal sizes",
    "np.tensordot(x, y, 4)": "rank 3",
    "np.cross(x, y)": "vectors of 3",
    "np.einsum('ij,jk', x, y)": "a term for 3 axes",
    "np.einsum('ijk', x, y)": "expected 1 operands",
    "np.einsum('ijk,kji', x, y)": "one size for 'k'",
    "np.einsum('iij', x)": "one size for 'i'",
    "np.einsum('ijk->ii', x)": "once each",
    "np.einsum('ijk->l', x)": "once each",
    "np.einsum('...k->k', x)": "a term for 3 axes",
    "np.einsum('i..k', x)": "at most one '...'",
    "np.einsum(x, [0, 1, 52])": "0 to 51",
    "np.convolve(x, y)": "two vectors",
    "np.split(x, 2)": "that divides 3",
    "np.array_split(x, 0)": "above 0",
    "np.vsplit(x[0, 0], 5)": "rank 2 or more",
    "np.pad(x, -1)": "not negative",
    "np.pad(x, 1.5)": "an integer",
    "np.pad(x, (1, 2, 3))": "3 pairs",
    "np.pad(x, 1, 'mean')": "mode among",
    "np.pad(x, 1, 'reflect', reflect_type='odd')": "reflect_type",
    "np.pad(x, 1, 'edge', constant_values=1)": "mode='constant'",
    "np.pad(x[:0], 1, 'edge')": "elements to copy",
    "np.roll(x, (1, 2), (0, 1, 2))": "one shift",
    "np.repeat(x, [1, 2], 0)": "one count, or 3",
    "np.repeat(x[0, 0], np.argsort(y[0, 0]))": "concrete value",
    "np.tile(x, -1)": "not negative",
    "np.diag(x)": "a vector or a matrix",
    "np.diagonal(x, 0, 1, 1)": "at most once",
    "np.meshgrid(x, y, indexing='yx')": "indexing must be",
    "np.lib.stride_tricks.sliding_window_view(x, 6, 2)": "within the 5",
    "np.full_like(x[0], y)": "stretches to",
    "nc.softmax(x, 3)": "rank 3",
    "nc.layer_norm(x, y[0, 0], axis=1)": "broadcast",
    "nc.rms_norm(x[0], y)": "a weight or bias",
    "nc.gelu(x, approximate='none')": "True or False",
    "nc.conv(x, y[0])": "batch, channels",
    "nc.conv(x, y[:, :2])": "expected 2 channels",
    "nc.conv(x, y[:, :2], groups=2)": "divide the 3 filters",
    "nc.conv(x, y, padding=(1, 2))": "each of 1 axes",
    "nc.conv(x, y, stride=0)": "above 0",
    "nc.conv(x, y, dilation=2)": "within the 5",
}


@pytest.mark.parametrize("call", ERRORS)
def test_error(call):
    with pytest.raises(nc.Error, match=ERRORS[call]):
        nc.jit(function_of(call), device="reference")(X, Y)
