"""The only code that depends on the device or on an enclosing JAX transformation."""
