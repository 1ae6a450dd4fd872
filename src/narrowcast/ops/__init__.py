"""NumPy's functions, and those that it lacks, written over the primitives.

Every module here is imported, which registers its functions with NumPy's dispatch. Start with
`core`, which the rest are written in. Most functions are pure operations on tracers. What a call
does to memory is wrapped around them, in `numpy`.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
