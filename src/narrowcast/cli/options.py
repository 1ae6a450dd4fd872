"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ModelSource = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repository/path.")
]
FormatName = Annotated[
    str | None, typer.Option("--format", metavar="F", help="Such as bf16, f16, e4m3fn or e5m4.")
]
Keep = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="An operator type, or a glob over node names, to keep wide."
    ),
]
Operands = Annotated[
    str | None,
    typer.Option(metavar="F", help="An 8-bit or block format for the operands of products."),
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="F", help="The weights' own format, such as int4, uint4:64 or nvfp4."),
]
Accumulate = Annotated[
    str | None,
    typer.Option(
        metavar="F",
        help="The format in which sums and products add up, or a card such as h100.",
    ),
]
Saturate = Annotated[
    bool, typer.Option("--saturate", help="Overflow gives the largest value, not Inf or NaN.")
]
MathMode = Annotated[
    str,
    typer.Option(
        metavar="MODE",
        help="pedantic, default or fast. fast:tf32, fast:bf16 and fast:f16 also round the float32 "
        "operands of products.",
    ),
]
DeviceName = Annotated[
    str,
    typer.Option(metavar="NAME", help="cpu, cuda, cuda:N, opencl, or reference: the interpreter."),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="By default, every processor.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH",
        help=".npz, .npy, .safetensors, .json, .pb, or a folder. Repeatable.",
    ),
]
Page = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the report as a web page.")
]
Tolerance = Annotated[
    float | None, typer.Option(metavar="T", help="The largest error that passes.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Spread the samples over a Dask cluster.")
]
MetricName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Judge by l2, kl, cosine, ranking, boxes or spectrum."),
]
OutputPatterns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB", help="The outputs to judge; by default all but a cache. Repeatable."
    ),
]
Reference = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The model to compare with, such as the original."),
]
Engine = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="onnxruntime-cpu, onnxruntime-cuda or tensorrt. By default the file suits them all.",
    ),
]
