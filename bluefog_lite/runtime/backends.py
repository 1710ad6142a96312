"""What can connect hosts. It loads no torch, since `bfrun` needs the names."""

# Each is a `NetworkBackend` made from (rank, size, address). MPI is not here: it also starts ranks.
NETWORK_BACKENDS = {
    "gloo": "bluefog_lite.runtime.gloo_job:GlooNetwork",
}


def backend_names() -> tuple[str, ...]:
    return "auto", "mpi", *NETWORK_BACKENDS
