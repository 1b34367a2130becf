"""Readers and writers for the files that store or list clips, embeddings and trials."""
