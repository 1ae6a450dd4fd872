"""Loading machine code, and running programs on the CPU."""
