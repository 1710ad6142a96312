"""The parts of `bfrun` that start a job, watch it and stop it.

The process tree is: `bfrun`, then mpiexec or an ssh for each host if needed, then one shim for each
rank, and then the user's command.

- `mpiexec` builds the command of an mpiexec, and `direct` those of the shims if there is none.
- `addresses` starts the job's store, and `secret` reads or makes its secret.
- `children` runs those commands on this host.
- `ssh` logs in to the other hosts, with the options of `ssh_options`.
- `remote` runs the shims on those hosts, if mpiexec does not.
- `shim` is the parent of one rank, and reports what happens to the rank.
- `job_status` decides from those reports whether the job has failed.
- `restarts` decides when a failed rank starts anew.
- `supervisor` is the main loop of `bfrun`, which connects the others.
"""
