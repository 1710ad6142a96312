"""The operations on CUDA tensors: the ranks agree on the host, and NCCL moves the bytes."""
