"""The fast path. `path` decides when to take it, and `_fast_path.c` does the work."""
