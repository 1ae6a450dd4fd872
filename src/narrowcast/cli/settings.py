"""What every command on a model is told, said once."""

import functools
import inspect
import itertools
from collections.abc import Callable, Container, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import narrowcast as nc
from narrowcast.analysis.measure import metric_of
from narrowcast.cli import options
from narrowcast.cli.destinations import check_destination
from narrowcast.cli.terminal import progress
from narrowcast.errors import ArgumentError
from narrowcast.frontends.onnx.model import Model


@dataclass(frozen=True)
class Settings:
    source: options.ModelSource
    keep: options.Keep = None
    weights: options.Weights = None
    operands: options.Operands = None
    accumulate: options.Accumulate = None
    saturate: options.Saturate = False
    math_mode: options.MathMode = "default"
    device: options.DeviceName = "cpu"
    threads: options.Threads = None

    @property
    def narrowing(self) -> dict[str, Any]:
        """The keywords of `narrow`, which `verify`, `convert` and `sweep` take too."""
        return {
            "keep": self.keep or (),
            "operands": self.operands,
            "accumulate": self.accumulate,
            "saturate": self.saturate,
        } | ({} if self.weights is None else {"weights": self.weights})

    def load(self) -> Model:
        progress(f"loading {self.source}")
        return nc.onnx.load(self.source, device=self.device)

    def in_format(self, model: Model, fmt: str | None) -> Model:
        if fmt is not None or self.weights is not None:
            model = nc.narrow(model, fmt, **self.narrowing)
        elif any(self.narrowing.values()):
            raise ArgumentError("--keep, --operands, --accumulate and --saturate need --format")
        return model


@dataclass(frozen=True)
class Judging:
    """What `verify`, `convert` and `sweep` are told beside that."""

    tolerance: options.Tolerance = None
    metric: options.MetricName = None
    outputs: options.OutputPatterns = None
    reference: options.Reference = None
    scheduler: options.Scheduler = None

    def keywords(self, settings: Settings) -> dict[str, Any]:
        """For those functions. The reference is loaded."""
        metric_of(self.metric)  # A misspelt name is reported before any download.
        globs = [glob for each in self.outputs or () for glob in each.split(",")]
        reference = self.reference and replace(settings, source=self.reference).load()
        return asdict(self) | {"outputs": globs or None, "reference": reference or None}

    def check_destination(
        self,
        path: Path,
        settings: Settings,
        model: Model,
        reference: Model | None,
        inputs: Iterable[Path] | None,
    ) -> None:
        check_destination(path, settings.source, model, inputs)
        if reference:
            check_destination(path, str(self.reference), reference, None)


def listed(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


Command = Callable[..., None]


def command(*, without: Container[str] = ()) -> Callable[[Command], Command]:
    """Make the fields of a function's `Settings`, and of its `Judging`, into its options.

    It then runs in their math mode, and with their threads.
    """

    def decorate(function: Command) -> Command:
        own = dict(inspect.signature(function).parameters)
        groups = {x: own.pop(x).annotation for x in ("judging", "settings") if x in own}
        fields = {
            name: [x for x in inspect.signature(group).parameters.values() if x.name not in without]
            for name, group in groups.items()
        }

        @functools.wraps(function)
        def with_settings(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{each.name: given.pop(each.name) for each in fields[name]})
            settings = given["settings"]
            if settings.threads is not None:
                nc.set_num_threads(settings.threads)
            with nc.math_mode(settings.math_mode):
                function(**given)

        # Typer reads a command's options from its signature.
        every = itertools.chain(own.values(), *fields.values())
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in every]
        vars(with_settings)["__signature__"] = inspect.Signature(parameters)
        with_settings.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_settings

    return decorate
