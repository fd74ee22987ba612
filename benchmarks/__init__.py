"""Benchmarks: targets with reference moments, independent metrics and a sampler comparison."""
