"""Flashover beside its peers, in one run. docs/benchmarks.md has the commands and the figures."""
