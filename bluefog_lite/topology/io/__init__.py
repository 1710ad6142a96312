"""Reads and writes the files of topologies and of networks."""
