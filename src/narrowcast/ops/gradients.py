"""Operations that change no value, only derivatives. `transforms.autodiff.rules` has those."""

from __future__ import annotations

from narrowcast.trace import Tracer, operation


@operation(role="move", own_derivative=True)
def stop_gradient(x: Tracer) -> Tracer:
    return x


@operation(role="move", own_derivative=True)
def straight_through(value: Tracer, smooth: Tracer) -> Tracer:
    """`value`, with the derivative of `smooth`."""
    return value
