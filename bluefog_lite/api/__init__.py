"""The public functions. Each checks its arguments, and passes the call on to a backend.

An operation gets its backend and a `Call` from `calls.begin`. It starts inside the call's `with`
block, which tells the peers if this rank raises, and a blocking function then waits with
`Handle.collect`. `docs/reference.rst` describes the arguments `name` and `group` for all of them.
"""
