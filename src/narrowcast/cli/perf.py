"""`narrowcast perf`."""

import time
from collections.abc import Sequence
from typing import Any

from narrowcast.analysis.run.timing import best_seconds
from narrowcast.cli import options
from narrowcast.cli.profile import Timings, print_profile
from narrowcast.cli.samples import Sample, one_sample
from narrowcast.cli.settings import Settings, command
from narrowcast.frontends.onnx.model import Model
from narrowcast.support.text import printable
from narrowcast.support.threads import thread_count
from narrowcast.trace import Stored

_PROFILED_RUNS = 5


@command()
def perf(
    settings: Settings,
    inputs: options.Inputs = None,
    fmt: options.FormatName = None,
) -> None:
    """Time a model on one sample, by default a random one, and show where the time goes."""
    wide = settings.load()
    model = settings.in_format(wide, fmt)
    sample = one_sample(inputs, model)
    start = time.perf_counter()
    stages = model.stages(sample, tuple(model.outputs))
    programs = [(stage.compiled().runnable, stage.arguments) for stage in stages]
    seconds = time.perf_counter() - start
    variants = {fmt or settings.weights or "as it is": model, "as it is": wide}
    times = {label: _time(variant, sample) for label, variant in variants.items()}
    print(printable(", ".join(f"{name}{list(value.shape)}" for name, value in sample.items())))
    split = f", as {len(programs)} programs" if len(programs) > 1 else ""
    print(f"compiled in {seconds:.2f} s{split}; {thread_count()} threads")
    for label, seconds in times.items():
        print(f"{label}: {seconds * 1e3:.3g} ms")
    if settings.device != "reference":
        print_profile([_profile(programs) for _ in range(_PROFILED_RUNS)], settings.device)


def _profile(programs: Sequence[tuple[Any, Sequence[Stored]]]) -> Timings:
    return [
        timing
        for executable, arguments in programs
        for timing in executable.profile([argument.data for argument in arguments])
    ]


def _time(model: Model, sample: Sample) -> float:
    model(sample)
    return best_seconds(lambda: model(sample), budget=1)
