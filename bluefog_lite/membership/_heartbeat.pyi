def start(listener: int, milliseconds: int, /) -> None:
    """Starts the process's one pulse, on a nonblocking socket. It ends when that is shut down."""

def finish(has_thread: bool, /) -> None:
    """Waits for that end, unless this is a forked child, and closes the connections."""
