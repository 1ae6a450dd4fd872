"""Write a model with its weights in fewer than 16 bits, and all else as it was.

`finding` says which constants are weights, `patterns` has the nodes by which each engine reads
them, and `rewriting` puts those into a copy of the model. `packer` is the way in.
"""
