"""Shows a whole job: what each rank does, and what limits them all.

Each rank's `meter` makes its `report`. While somebody watches, the ranks post their reports on a
`board` in the job's store. The watcher, which needs no torch, puts them together as the job's
`status`, with a `verdict`. The `dashboard` serves that as a page, and as `metrics` for Prometheus.
Whether or not anybody watches, the `advisor` logs the verdict of a job that mostly waits.
"""
