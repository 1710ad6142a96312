"""The mixing kernels and the memory that they work on."""
