"""Write a narrowed model as an ONNX model.

The writer reads the same recipe as the compiler, so the file, run as it is, gives the bits of the
narrowed model. `proto_graph` and `element_types` read the model, `legality` says what a file can
hold and `engines` take, `forms` chooses each value's type, `emission` writes the nodes, and
`storage` the weights. `writer` is the way in.
"""
