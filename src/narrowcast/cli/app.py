"""The commands, as one Typer application."""

import logging
import traceback
from typing import Annotated

import typer

from narrowcast import __version__
from narrowcast.cli import FAILED
from narrowcast.cli.compile import compile
from narrowcast.cli.compress import compress
from narrowcast.cli.convert import convert
from narrowcast.cli.formats import formats
from narrowcast.cli.perf import perf
from narrowcast.cli.run import run
from narrowcast.cli.streams import guarded_errors, guarded_output
from narrowcast.cli.sweep import sweep
from narrowcast.cli.terminal import say
from narrowcast.cli.verify import verify
from narrowcast.errors import Error
from narrowcast.support.float_mode import default_mode

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (verify, convert, compress, sweep, run, perf, compile):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(formats)  # Values such as -1.5.


def _show_version(asked: bool) -> None:
    if asked:
        print(f"narrowcast {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run ONNX models in bfloat16, or any other float format, with exactly the right bits."""


def dispatch(arguments: list[str] | None) -> int:
    """Run a command, and return its exit status."""
    # Dask logs a traceback when it loses its scheduler, beside the error that it raises.
    logging.getLogger("distributed.client").disabled = True
    with guarded_errors():
        try:
            with guarded_output(), default_mode():
                app(arguments, prog_name="narrowcast")
        except SystemExit as ending:
            # Only a command's own `Exit` is a verdict. Typer also exits with 1 when it gives up.
            is_meant = isinstance(ending.__context__, typer.Exit)
            return int(ending.code or 0) if is_meant else FAILED
        except (Error, MemoryError) as error:
            say(f"error: {str(error) or 'out of memory'}")
        except Exception:
            traceback.print_exc()
            say("error: this is a bug in narrowcast; the traceback above says where")
    return FAILED
