"""The arithmetic of averaging, and the memory that it works on.

`mixing` computes weighted sums on the CPU, and `gpu` computes them on a GPU. `scattered` applies
the CPU kernel to many tensors at once. `buffer` views tensors as plain bytes, and `pool` recycles
large buffers and lets the other ranks of a host read them.
"""
