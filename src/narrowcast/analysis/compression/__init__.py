"""`compress`: choose a format for each weight, write the model, and measure what was written.

`curvature` finds how the outputs feel an error in each weight, `menu` prices each format by that,
and `knapsack` gives the best mix for a size. Those are estimates, and only choose what to try:
`trials` writes a mix, with `rounding`, and runs it. `compressor` decides.
"""
