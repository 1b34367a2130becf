"""Faster forms of the operations in a training step, applied to any model's trace."""
