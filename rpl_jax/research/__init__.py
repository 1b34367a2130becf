"""Evaluation protocols, tasks, sweeps and benchmarks."""
