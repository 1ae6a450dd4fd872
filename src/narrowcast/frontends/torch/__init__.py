"""PyTorch modules. Only this package imports PyTorch, and only once it has been given a module.

`capture/` has `torch.export` record a module in a narrow type, `read/` makes a graph of that, over
the `operators/`, and `write/` repairs the module. `narrowed.py` runs and trains it in any format.
"""
