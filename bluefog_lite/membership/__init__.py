"""Decides which ranks are alive, in a job that goes on after a rank is lost.

Each rank has a heartbeat (`heartbeat.py`), which the failure detectors of other ranks listen to
(`detector.py`). A rank that finds a peer missing writes that to a log in the store (`log.py`), from
which all ranks learn the same sequence of views (`membership.py`). On a real rank, the threads of
`service.py` drive all of this. `newcomers.py` finds a rank for a process that joins late, and
`fallback.py` takes the place of a store that is lost with its host.
"""
