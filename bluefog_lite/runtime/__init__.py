"""A rank's place in its job: joining, the machines, the topology in force, and leaving."""
