"""Chooses a topology for a network: `choice` picks among the `candidates` by their `timing`."""
