"""Frozen pretrained networks that turn 16 kHz waveforms into embeddings and frame features."""
