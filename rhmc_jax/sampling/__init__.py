"""The state of a run, and its warm-up and sampling loops."""
