"""`convert`: plan what stays wide, write the model, and measure what was written."""
