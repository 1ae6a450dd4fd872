"""Concrete arrays in any format, and the functions that make and take them."""
