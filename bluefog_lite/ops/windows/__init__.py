"""Bluefog's windows: a tensor, and a slot for each in-neighbor to write to at any time."""
