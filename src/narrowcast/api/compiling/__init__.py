"""From a user's function and its arguments to a compiled program that is kept."""
