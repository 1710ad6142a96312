"""A group is a set of ranks that communicate with each other, with its own topology and counters.

Users and topologies use group ranks, and the engine and the backends use job ranks. This package
translates from the first kind to the second.
"""
