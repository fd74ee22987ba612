"""The paper's Table 2, measured: `python -m benchmarks.table2`."""
