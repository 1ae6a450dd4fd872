"""Time contenders in turns, check their results, and print ratios."""

import statistics
import time

import numpy as np

ROUNDS = 5
SETTLE_SECONDS = 0.15
"""Each library's threads spin for a while after a call, and would slow the next library."""
TURN_SECONDS = 0.15


def median_seconds(contenders):
    """The median time of each callable. They take turns, so that drift affects all alike."""
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            if times[name] and times[name][0] > 1:
                continue  # One run of a slow contender says enough.
            time.sleep(SETTLE_SECONDS)
            deadline = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def as_float64(result):
    if hasattr(result, "detach"):
        result = result.double()
    elif hasattr(result, "to_numpy"):
        result = result.to_numpy()
    return np.asarray(result).astype(np.float64)


def changed_share(actual, expected):
    return np.mean((actual != expected) & ~(np.isnan(actual) & np.isnan(expected)))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compare(title, ours, peers, expected, *, tolerance=None, mark=None):
    """Time `ours` against the fastest of `peers`, and return the ratio.

    Our result must have the bits of `expected`, or be within `tolerance` of it in relative L2.
    A peer's difference is printed beside its time.
    """
    contenders, expected = {"narrowcast": ours, **peers}, as_float64(expected)
    measure = changed_share if tolerance is None else relative_error
    errors = {name: measure(as_float64(call()), expected) for name, call in contenders.items()}
    if not errors["narrowcast"] <= (tolerance or 0):
        raise SystemExit(f"{title}: narrowcast's result is wrong, by {errors['narrowcast']:.3g}")
    seconds = median_seconds(contenders)
    fastest = min(peers, key=seconds.get)
    ratio = seconds[fastest] / seconds["narrowcast"]
    verdict = "" if mark is None else f" (mark {mark}x: {'met' if ratio >= mark else 'MISSED'})"
    print(f"{title}: {ratio:.2f}x {fastest}{verdict}")
    for name in contenders:
        if tolerance is None:
            difference = f"{errors[name]:.1%} of results differ" if errors[name] else "exact"
        else:
            difference = f"error {errors[name]:.2g}"
        print(f"    {name:<24}{seconds[name] * 1e3:10.3f} ms   {difference}", flush=True)
    return ratio
