"""Gossip inside the common training stacks: `transformers`, `accelerate` and `lightning`.

Each module needs the extra of its name.
"""
