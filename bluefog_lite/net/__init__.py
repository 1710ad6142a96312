"""The two small processes that carry a job's traffic between hosts, over TLS.

Each rank has a *gateway*, which owns its connections. Python's `ssl` takes the GIL for every
16 KiB, so a rank that ran TLS itself could not compute and communicate at once. A job may also have
a *hub*, whose one port serves the store and relays the connections that cannot be made directly.

- `credentials` makes a certificate from the job's secret.
- `records` is the format on the wire, and `connection` is one TLS connection that carries it.
- `server` accepts connections, and drops those of strangers.
- `session` numbers the records between two gateways, so that none is lost with a connection.
- `peer` keeps a session connected, by the `routes` that exist: direct, or through a `relay`.
- `registration` keeps a gateway in the hub's reach, and `memory_store` is the hub's store.
- `gateway` and `hub` are the two programs, and `processes` starts them.
- `commands` is the format between a rank and its gateway, and `payloads` moves large payloads.

Nothing here imports torch, so both programs start quickly and stay small.
"""
