"""`narrowcast compile`."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from narrowcast.backends.c_names import BANNER, ExportNames
from narrowcast.cli import options
from narrowcast.cli.destinations import check_destination
from narrowcast.cli.samples import Sample, one_sample, random_sample
from narrowcast.cli.settings import Settings, command
from narrowcast.cli.terminal import say
from narrowcast.errors import ArgumentError, FileError, MissingFileError
from narrowcast.frontends.onnx.model import Model
from narrowcast.support.files import reading, replacing_path
from narrowcast.support.text import printable
from narrowcast.targets import TARGETS, find_target

Emit = Annotated[
    Literal["graph", "llvm", "asm", "object", "stablehlo"],
    typer.Option(help="For a CPU, an object comes with a C header."),
]
TargetName = Annotated[str, typer.Option(metavar="T", help=f"host, {', '.join(TARGETS)}.")]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="FILE", help="By default MODEL.o, or for text standard output."
    ),
]
EntryName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The C function's name. By default, nc_MODEL.")
]


@command(without=("device", "threads"))
def compile(
    settings: Settings,
    emit: Emit,
    target: TargetName = "host",
    inputs: options.Inputs = None,
    output: Output = None,
    name: EntryName = None,
    fmt: options.FormatName = None,
) -> None:
    """Compile a model for any target: to read, or to link into a C program.

    One sample in --inputs gives the shapes.
    """
    names = ExportNames(Path(settings.source).stem, (), ())
    entry = (names if name is None else names.choosing(name)).function
    if output is None and emit == "object":
        output = Path(f"{names.program}.o")
    files: dict[str, Path] = {emit: output} if output else {}
    if not find_target(target).dialect and output and emit == "object":
        files["header"] = _header_beside(output)
    model = settings.load()
    for path in files.values():
        check_destination(path, settings.source, model, inputs)

    model = settings.in_format(model, fmt)
    feeds = one_sample(inputs, model) if inputs else _guessed_sample(model)
    lowered = model.lower(feeds, target=target).named(entry)
    if not files:
        print(getattr(lowered, emit).rstrip("\n"))
        return
    with ExitStack() as stack:  # No file takes its place until all have been written.
        for kind, path in files.items():
            contents = getattr(lowered, kind)
            partial = stack.enter_context(replacing_path(path))
            partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    print(printable(f"wrote {' and '.join(map(str, files.values()))}"))


def _guessed_sample(model: Model) -> Sample:
    feeds = random_sample(model)
    if guessed := [x for x in feeds if feeds[x].shape != model.inputs[x].shape]:
        shapes = ", ".join(f"{x}{list(feeds[x].shape)}" for x in guessed)
        say(f"compiling for {shapes}; choose shapes with --inputs")
    return feeds


def _header_beside(output: Path) -> Path:
    """Nobody named this file, so it may replace only an earlier export's."""
    header = output.parent / f"{output.stem}.h"
    if header == output:
        raise ArgumentError(f"expected another name for the object; {output} is for its header")
    start = BANNER.encode()
    with suppress(MissingFileError), reading(header) as file:
        start = file.read(len(start))
    if start != BANNER.encode():
        raise FileError(
            f"cannot replace {header}, which narrowcast did not make; choose another -o"
        )
    return header
