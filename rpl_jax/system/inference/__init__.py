"""Applying a fitted model to new clips."""
