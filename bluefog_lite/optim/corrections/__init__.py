"""The gain and the drift correction, which make gossip train as DDP does with the same settings.

`stage` wraps the inner optimizer's step, and is all that the pipeline sees. `statistics` compares
the ranks' gradients, and `gain` and `drift` act on what it finds.
"""
