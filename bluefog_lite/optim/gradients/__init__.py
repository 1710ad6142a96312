"""Gradient allreduce, which averages the gradients during the backward pass."""
