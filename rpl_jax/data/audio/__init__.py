"""Decoding of audio files and arrays into prepared 16 kHz waveforms."""
