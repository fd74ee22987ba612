"""Batching and threading for a CPU."""
