"""Benchmarks of rpl_jax against PyTorch. Run them with `python -m benchmarks`."""
