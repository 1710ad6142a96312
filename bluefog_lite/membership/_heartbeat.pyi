def start(listener: int, milliseconds: int, /) -> None:
    """Start the process's one heartbeat thread. It runs until the listening socket is shut down."""

def finish(has_thread: bool, /) -> None:
    """Wait for the thread, which a forked child does not have, and close the connections."""
