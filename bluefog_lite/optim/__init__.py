"""Decentralized training: a wrapper around the user's optimizer, and the rules that it runs.

`plan` checks the options. A step then goes down this list:

- `wrapper` looks like a torch optimizer.
- `synchronizer` checks the gradients and the parameters, with the help of `watch/`.
- `pipeline` runs the rule, and decides when each of its mixes starts and ends.
- `rules/` says what a step computes.
- `gossip/` exchanges tensors with the neighbors, in the form that a codec chooses.
"""
