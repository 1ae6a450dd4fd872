"""Whether rounding explains a real engine's values: what it could give, and how far they lie."""
