"""Finds out why an operation waits: `stalls` asks the peers, and `deadlocks` looks for a cycle."""
