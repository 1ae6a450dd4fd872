"""The metric `spectrum`: whether a waveform sounds the same, whatever its phase and timing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from narrowcast.analysis.measure.metric import (
    Case,
    Figure,
    Metric,
    Outputs,
    Score,
    as_rows,
    chosen,
    is_float,
    joined,
)
from narrowcast.formats import Data

_WINDOW, _HOP, _BANDS = 1024, 256, 48
_DRIFT = 64
"""How many frames apart the two may run, beyond what their lengths differ by."""
_RETIMED = 1 / 2
"""A voice that takes one frame more for a sound meets its own noise at other places from then on.
Nobody hears that, but it is a distance of up to 0.13, so a distance then counts for less."""


def _is_sound(_: str, wide: Data) -> bool:
    """A long row that swings about zero, and in which neighbours are alike."""
    if not (is_float(wide) and wide.ndim and 0 < wide.size <= 8 * wide.shape[-1] >= 32 * _WINDOW):
        return False
    row = as_rows(wide)[0].astype(np.float64)
    return bool(abs(row.mean()) < row.std() / 4 and np.diff(row).std() < row.std())


def _suits(wide: Outputs) -> bool:
    return any(_is_sound(*item) for item in wide.items())


def _score(case: Case) -> Score:
    tests = _is_sound, lambda _, x: x.size > 0 and x.shape[-1:] >= (_WINDOW,)
    errors: dict[str, float | None] = {}
    figures = []
    for name in chosen(case, f"a waveform of {_WINDOW} values or more for spectrum", *tests):
        narrow, wide = case.narrow[name], np.nan_to_num(case.wide[name])
        if narrow.shape[:-1] != wide.shape[:-1] or not (narrow.size and np.isfinite(narrow).all()):
            errors[name] = None
            continue
        pairs = zip(map(_bands, as_rows(narrow)), map(_bands, as_rows(wide)), strict=True)
        distance = max(_distance(*pair) for pair in pairs)
        stretch = abs(narrow.shape[-1] / wide.shape[-1] - 1)
        errors[name] = max(distance * (_RETIMED if stretch else 1), stretch)
        figures.append(
            {
                "spectral distance": Figure(distance, "most"),
                "change of length": Figure(stretch, "most"),
            }
        )
    return Score(errors, joined(figures))


def _bands(waveform: Data) -> Data:
    """[frames, bands], wider toward the top, as loud as they sound: the root of amplitude."""
    padded = np.pad(waveform.astype(np.float64), _WINDOW // 2)
    frames = sliding_window_view(padded, _WINDOW)[::_HOP] * np.hanning(_WINDOW)
    power = np.square(abs(np.fft.rfft(frames)))
    starts = (np.geomspace(32, 32 + _WINDOW // 2, _BANDS, endpoint=False) - 32).astype(int)
    bands = np.pad(np.add.reduceat(power, starts, axis=1), [(1, 1), (0, 0)])
    loudness: Data = (bands[:-2] + bands[1:-1] + bands[2:]) ** 0.25
    return loudness


def _distance(narrow: Data, wide: Data) -> float:
    """Relative L2 along the best alignment, for which each side's frames all count."""
    if not wide.any():
        return float(narrow.any())
    squares = max(_aligned(narrow, wide), _aligned(wide, narrow))
    return float(np.sqrt(squares / np.square(wide).sum(axis=1).mean()))


def _aligned(frames: Data, other: Data) -> float:
    """The least mean square, if each frame moves on by 0, 1 or 2 of the other's."""
    totals, reach = np.zeros(len(other)), _DRIFT + abs(len(frames) - len(other))
    totals[3:] = np.inf
    for at, frame in enumerate(frames):
        near = slice(max(at - reach, 0), at + reach)
        earlier = np.minimum(
            totals, np.r_[np.inf, np.minimum(totals, np.r_[np.inf, totals[:-1]])[:-1]]
        )
        totals = np.full(len(other), np.inf)
        totals[near] = earlier[near] + np.square(other[near] - frame).sum(axis=1)
    return float(totals.min() / len(frames))


SPECTRUM = Metric("spectrum", _score, 0.1, _suits)
