"""How few operations must stay wide for an error to be met.

`sensitivity` goes back over a `tape` to estimate what each rounding costs, `ranking` orders the
operations by that, and `fewest` finds how many of them are enough. Estimates only choose what to
try: a trial runs it.
"""
