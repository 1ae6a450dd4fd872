"""Find the trial that suits a budget. The menu says which mix to try at a size; runs decide."""

import math

from narrowcast.analysis.compression.menu import Menu, Mix, size_of
from narrowcast.analysis.compression.trials import Trial, Trials

CLOSE = 1.01
"""Sizes that are within this ratio are not told apart."""

BISECTIONS = 7
CURVE = 4
"""Under a size, this many mixes up to the size of the finest are run too, for the report."""


def mix_within(menu: Menu, smallest: Trial, size: int) -> Mix:
    """For a file of `size` bytes, if all but its weights take what they did in `smallest`."""
    return menu.within(size - (smallest.size - size_of(smallest.mix)))


def best_within(trials: Trials, menu: Menu, smallest: Trial, size: int) -> Trial | None:
    """The least error in a file of at most `size` bytes."""
    room = size
    trial = trials.of(menu, mix_within(menu, smallest, room))
    while trial.size > size and trial.mix != menu.smallest:  # A pattern's nodes take room too.
        room -= max(2 * (trial.size - size), size - room)
        trial = trials.of(menu, mix_within(menu, smallest, room))
    least, most = size_of(menu.smallest), size_of(menu.finest)
    for step in range(CURVE):
        trials.of(menu, menu.within(least + (most - least) * step // (CURVE - 1)))
    fitting = (each for each in trials.made_from(menu) if each.size <= size)
    return min(fitting, key=lambda each: each.error, default=None)


def smallest_within(trials: Trials, menu: Menu, error: float, above: int) -> Trial:
    """The smallest that has at most this error and more than `above` bytes, or else the largest."""

    def passes(trial: Trial) -> bool:
        return trial.error <= error and trial.size > above

    first = trials.of(menu, menu.smallest)
    # Not the finest mix itself: a few weights that no format suits can spoil it.
    trials.of(menu, menu.within(size_of(menu.finest)))
    if passes(first):
        return first
    made = trials.made_from(menu)
    best = next(filter(passes, made), None)
    high = size_of(best.mix if best else menu.largest)
    low = max((size_of(x.mix) for x in made if size_of(x.mix) < high), default=high)
    for _ in range(BISECTIONS):
        if high <= CLOSE * low:
            break
        middle = math.isqrt(low * high)
        if passes(trial := trials.of(menu, menu.within(middle))):
            best, high = trial, size_of(trial.mix)
        else:
            low = middle
    return best or trials.of(menu, menu.largest)
