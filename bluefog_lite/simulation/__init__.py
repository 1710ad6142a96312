"""Many ranks in one process, with injected faults."""
