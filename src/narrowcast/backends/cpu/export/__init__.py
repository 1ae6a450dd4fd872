"""Ahead-of-time export: a whole program as one object file and a C header."""
