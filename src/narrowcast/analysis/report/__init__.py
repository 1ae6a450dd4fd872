"""What `verify` and `convert` found: as records, in words, and on a page."""

from functools import partial

from narrowcast.support.migrations import moved

__getattr__ = partial(moved, __name__)  # Pickles of version 1 look for the records here.
