"""The kinds of store, and the rendezvous in which the founders of a job exchange peer info."""
