"""Decision records and their probabilities."""
