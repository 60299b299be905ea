"""The parts of `python -m benchmarks`. Each has a `run(bench)` that prints one table."""
