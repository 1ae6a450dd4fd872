"""The C header of an exported program. It is valid C99 and C++11, whatever its names hold."""

import math
from collections.abc import Sequence

from narrowcast.backends.c_names import BANNER, ExportNames, quoted
from narrowcast.backends.cpu.export.c_entry import c_scalar
from narrowcast.formats import DType
from narrowcast.ir import Graph, Node, TensorType

"""How every header starts, which tells it from one that somebody wrote."""

_TEMPLATE = """\
{banner} from {program}, for {target}. */
#ifndef NARROWCAST_{function}_H
#define NARROWCAST_{function}_H

#include <stdbool.h>
#include <stdint.h>

#define {macro}_WORKSPACE_BYTES {workspace_bytes}

/* The number of elements of each array. */
{sizes}

#ifdef __cplusplus
extern "C" {{
#endif

/* Arrays are contiguous and row-major. An output overlaps no other argument. The workspace needs
 * no alignment and no contents, and calls that run at the same time need one each.
 *
{statuses}
 */
int {function}(
{parameters}
    void *workspace);

#ifdef __cplusplus
}}
#endif

#endif
"""


def header_text(
    graph: Graph, names: ExportNames, target: str, workspace_bytes: int, checks: Sequence[Node]
) -> str:
    macro, sizes, parameters = names.function.upper(), [], []
    values = zip(
        (*graph.inputs, *graph.outputs),
        (*names.inputs, *names.outputs),
        names.parameters(),
        strict=True,
    )
    for position, (node, text, name) in enumerate(values):
        is_input, element = position < len(graph.inputs), _c_type(node.dtype)
        if is_input and not node.shape:
            declaration = f"{element} {name}"
        else:
            declaration = f"{'const ' * is_input}{element} *{name}"
            sizes.append(f"#define {macro}_{name.upper()}_SIZE {math.prod(node.shape)}")
        parameters.append(f"    {declaration}, /* {_described(text, node.type)} */")
    return _TEMPLATE.format(
        banner=BANNER,
        program=quoted(names.program),
        target=target,
        function=names.function,
        macro=macro,
        workspace_bytes=workspace_bytes,
        sizes="\n".join(sizes),
        statuses="\n".join(f" * {line}" for line in _statuses(checks)),
        parameters="\n".join(parameters),
    )


def _c_type(dtype: DType) -> str:
    name = c_scalar(dtype).name
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(name, f"{name}_t")


def _described(text: str, tensor: TensorType) -> str:
    codes = "" if c_scalar(tensor.dtype).name == str(tensor.dtype) else ", as codes"
    return f"{quoted(text) + ': ' if text else ''}{tensor.dtype}{list(tensor.shape)}{codes}"


def _statuses(checks: Sequence[Node]) -> list[str]:
    if not checks:
        return ["Returns 0."]
    lines = ["Returns 0, or one of these for a value out of range. The outputs then mean nothing."]
    for number, check in enumerate(checks, start=1):
        where = f" in {quoted(str(check.source))}" if check.source else ""
        failure = check.attributes.get("failure")
        what = quoted(failure[1]) if failure else f"into an axis of size {check['size']}"
        lines.append(f"  {number}: {what}{where}")
    return lines
