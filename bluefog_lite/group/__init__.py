"""A group is a set of ranks that communicate with each other, with its own topology and counters.

There are two ways to number a rank. Users and topologies use *group ranks*, which count from 0
within a group. The engine and the backends use *job ranks*, which are the ranks in the world. This
package translates from the first kind to the second.
"""
