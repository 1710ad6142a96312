"""How the ranks of a job find each other when `init` is called.

In a *rendezvous*, every rank publishes its peer info, such as its host and its addresses, and gets
that of all other ranks. Ranks that MPI has started do this through MPI. All others use a key-value
*store* that every rank can reach. `stores` has the kinds of store, and `protocol` has the
rendezvous itself.
"""
