"""Decentralized training: a wrapper around the user's optimizer, and the rules that it runs.

A step goes down this list:

- `distributed` and `bluefog` turn the user's options into the parts of a wrapper.
- `wrapper` looks like a torch optimizer, and owns an update rule and a synchronizer.
- `synchronizer` decides when to communicate, and runs the rule. `gradient_sync` and `asynchronous`
  hold its variants.
- `rules` says what a step computes, through the operations of `rules.Step`.
- `gossip` mixes tensors with the neighbors, in the form that one of the `codecs` chooses.
"""
