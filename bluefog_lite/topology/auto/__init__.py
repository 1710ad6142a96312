"""Chooses a topology for a network: `choice` picks the fastest of the `candidates`."""
