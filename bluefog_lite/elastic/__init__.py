"""Training on ranks that come and go.

`admission` lets newcomers in. `stopping` has the ways to stop or leave when a signal comes, and
`sampler` and `deals` share the data among the live ranks.
"""
