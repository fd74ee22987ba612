"""The target density, pytrees, array operations, random numbers and validation."""
