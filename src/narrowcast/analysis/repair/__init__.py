"""How `convert` decides which operations stay wide.

`ranges` keeps what would overflow, whatever the samples' error. If the error is still too large,
`sensitivity` estimates what each rounding costs, `ranking` orders the operations by that, and
`search` finds how few of them are enough. Estimates only choose what to try: `trials` runs it.
"""
