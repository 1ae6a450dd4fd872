"""Write docs/operators.md from the importer's table of operators and ONNX's own schemas."""

from collections import defaultdict
from pathlib import Path

import onnx

import narrowcast.frontends.onnx.operators  # noqa: F401  (fills the table of operators)
from narrowcast.frontends.onnx.read.functions import function_versions
from narrowcast.frontends.onnx.read.reading import OLDEST_OPSET
from narrowcast.frontends.onnx.read.registry import OPERATORS, Operator

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# ONNX operators

`python scripts/operator_table.py` writes this page. [Limits](limits.md) says what else is refused.

narrowcast reads {count} operators. Each works from the opset given up to {newest}. The last column
says what it is under `narrow`:

- **computes:** its float operands are cast to the format, and its results are rounded once.
- **function:** the same. It is expanded from the function by which ONNX defines it.
- **moves:** it rounds nothing.
- **cast:** a cast to float32 or float64 becomes one to the format.
- **structure:** it hands values on. The nodes of its subgraphs are narrowed one by one.

A scatter that has a `reduction` computes.
"""

ROLES = {"compute": "computes", "move": "moves", "cast": "cast"}


def first_opsets() -> tuple[dict[tuple[str, str], int], dict[tuple[str, str], int]]:
    """When ONNX first has each operator, and when it first has it as a function."""
    defined: dict[tuple[str, str], int] = {}
    as_function: dict[tuple[str, str], int] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: x.since_version):
        defined.setdefault((schema.domain, schema.name), schema.since_version)
        if function_versions(schema):
            as_function.setdefault((schema.domain, schema.name), schema.since_version)
    return defined, as_function


def page() -> str:
    defined, as_function = first_opsets()
    rows = {key: (since, "function") for key, since in as_function.items()}
    rows["", "Constant"] = (1, "structure")
    for key, versions in OPERATORS.items():
        found = versions[max(versions)]({})
        role = ROLES[found.role] if isinstance(found, Operator) else "structure"
        rows[key] = (max(min(versions), defined.get(key, 1)), role)
    tables = defaultdict(list)
    for (domain, name), (since, role) in sorted(rows.items()):
        tables[domain].append(
            f"| {name} | {since if domain else max(since, OLDEST_OPSET)} | {role} |"
        )
    lines = [INTRODUCTION.format(count=len(rows), newest=onnx.defs.onnx_opset_version())]
    for domain, table in tables.items():
        heading = f"## `{domain or 'ai.onnx'}`\n"
        lines += [
            heading,
            "| Operator | From opset | Under `narrow` |",
            "|---|---|---|",
            *table,
            "",
        ]
    missing = sorted(name for domain, name in defined.keys() - rows.keys() if not domain)
    lines += ["## Refused by name\n", "The rest of `ai.onnx`:\n", *(f"- {x}" for x in missing)]
    return "\n".join([*lines, "", "So is every other operator of any other domain.\n"])


if __name__ == "__main__":
    PAGE.write_text(page())
