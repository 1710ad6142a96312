"""Transports move bytes to one peer. They know nothing of operations, graphs or weights."""
