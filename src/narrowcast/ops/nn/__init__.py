"""The layers of neural networks, for every front end.

A layer knows no front end's attributes, codes or layouts: the front end reads those, and calls it.
It works in float32 or wider, and rounds once or says that it leaves the rounding to its caller.
"""
