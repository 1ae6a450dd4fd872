"""From a module and the arguments of a call to an ATen graph, with the module left as it was."""
