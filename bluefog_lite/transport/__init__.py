"""Transports move bytes between two ranks, and know nothing of operations, graphs or weights.

`base` defines the interface that the engine uses. `shared_memory` implements it within a host, and
`gloo` and `mpi` implement it between hosts. `router` picks one of them for each peer. `nccl` moves
tensors between GPUs, and has an interface of its own.
"""
