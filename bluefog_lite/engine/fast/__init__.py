"""The fast path: a neighbor average between the ranks of one host, in a few calls of C code.

`_fast_path.c` uses the shared-memory ring buffers between the ranks directly, and writes exactly
the frames that the engine would, so a peer need not take the fast path too. It then expects the
common case, in which the next frame in each ring buffer is the one it needs and arrives soon. Such
a frame is checked with a single comparison and is read in place. In any other case, the engine
takes over from the point that was reached. Start at `path.py`.
"""
