"""A refusal must reach the user, since plain Python would have gone on where it was raised.

A function that catches one takes a branch that it never takes on real values, so its trace fails.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from narrowcast.errors import Error, TraceError, refusals
from narrowcast.trace.context import is_ours, raising_line


@contextmanager
def refusals_surfaced() -> Iterator[None]:
    """Around a trace. One inside another leaves its refusals to the outer one."""
    raised: list[Error] = []
    token = refusals.set(refusals.get(raised))
    try:
        yield
    except TypeError as error:
        if isinstance(error, Error) or "Tracer" not in str(error):
            raise
        raise TraceError(  # Code in C has refused a tracer by its type, without asking it.
            f"{raising_line(error)}: expected a concrete value; got a traced one: {error}. "
            "Write it with operators or NumPy's functions, or name the argument in static_argnames"
        ) from error
    finally:
        refusals.reset(token)
    for refusal in raised:
        # A traceback starts at the frame that caught it.
        if refusal.__traceback__ and not is_ours(refusal.__traceback__.tb_frame):
            raise TraceError(
                f"{refusal}. The function caught this error, which plain Python would not raise"
            ) from refusal
