"""The arithmetic of averaging, and the memory that it works on.

`mixing` computes weighted sums on the CPU, and `gpu/` computes them on a GPU. `scattered` applies
either kernel to many tensors at once, `finite` looks for NaN in them, and `quantizer` packs them.
`buffer` views tensors as plain bytes, and `pool` recycles large buffers.
"""
