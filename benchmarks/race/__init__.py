"""Comparison of rhmc_jax with baseline samplers: `python -m benchmarks.race --help`."""
