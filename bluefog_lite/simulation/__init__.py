"""Runs many ranks in one process, on a virtual clock and with injected faults."""
