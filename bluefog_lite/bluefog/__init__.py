"""The optimizers of Bluefog's API, which are made of the same parts as `DistributedOptimizer`."""
