"""Transports move bytes between two ranks, and know nothing of operations, graphs or weights.

`base` defines the interface that the engine uses, and the router that picks a transport for each
peer. `shared_memory` implements the interface within a host, and `tls`, `gloo` and `mpi` implement
it between hosts. `nccl` moves tensors between GPUs, and has an interface of its own.
"""
