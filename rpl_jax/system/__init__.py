"""The identification system: enrolling clips into a model, and making decisions with it."""
