"""Gossip inside the common training stacks: `transformers`, `accelerate` and `lightning`.

Each module needs the extra of its name. Only `_attendance` uses more than the public functions of
this package.
"""
