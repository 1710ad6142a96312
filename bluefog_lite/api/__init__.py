"""The public functions. Each checks its arguments, and passes the call on to a backend."""
