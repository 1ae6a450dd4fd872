"""Values and codes, in the tables that `narrowcast formats` prints."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from narrowcast.formats import FLOAT64, Format
from narrowcast.formats.text import number_text
from narrowcast.support.text import printable

Cells = Sequence[str]


def print_table(headers: Cells, rows: Iterable[Cells]) -> None:
    columns = [Column(Text(header), overflow="fold") for header in headers]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A file or a pipe has no width to fit, and a folded number cannot be searched for.
    Console(width=None if Console().is_terminal else 2**16).print(table)


def value_text(value: float) -> str:
    """With all the digits that float64 needs: a narrow format's shortest text would hide them."""
    return number_text(value, FLOAT64).removesuffix(".0")


def code_cells(code: int, fmt: Format) -> Cells:
    bits = f"{code:0{fmt.bits}b}"
    split = fmt.signed + fmt.exponent_bits
    fields = bits[: fmt.signed], bits[fmt.signed : split], bits[split:]
    return f"0x{code:0{-(-fmt.bits // 4)}x}", " ".join(filter(None, fields))
