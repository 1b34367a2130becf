"""Neural networks, each written for a single seed."""
