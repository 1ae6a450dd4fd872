"""From ONNX to a graph. Each operator is one small function that calls the library.

A model is read and checked once (`files`, `inlining`, `ordering`, `reading`, `source_graph`). It is
then bound for each set of input types (`binding`), node by node (`calls`, `expansion`,
`operators`), and is cut into `segments` wherever a shape depends on the values of the inputs.
"""
