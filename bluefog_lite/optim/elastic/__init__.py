"""Training on ranks that come and go.

`admission` lets a *newcomer*, a process that joins the running job, in at the start of an iteration
of the training loop, and gives it the state of a live rank, its *donor*. `stopping` has the ways to
stop or leave when a signal comes, and `sampler` and `deals` share the data among the live ranks.
"""
