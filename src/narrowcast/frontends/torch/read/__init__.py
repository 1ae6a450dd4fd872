"""From an ATen graph to one of ours, in which each ATen call is one source operation."""
