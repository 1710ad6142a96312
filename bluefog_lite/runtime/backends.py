"""What can connect hosts. It loads no torch, since `bfrun` needs the names."""

# Beside MPI, which also introduces the ranks: each is a `Job` made as Job(rank, size, address).
JOBS = {
    "gloo": "bluefog_lite.runtime.gloo_job:GlooJob",
}


def backend_names() -> tuple[str, ...]:
    return "auto", "mpi", *JOBS
