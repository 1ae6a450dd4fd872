"""ATen's operators, written over the library. Importing this package registers them all."""

from narrowcast.frontends.torch.operators import (  # noqa: F401
    elementwise,
    factories,
    images,
    indexing,
    layers,
    recurrent,
    reductions,
    shapes,
)
