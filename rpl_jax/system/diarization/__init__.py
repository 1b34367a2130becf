"""Segmenting recordings by speaker, and naming the segments."""
