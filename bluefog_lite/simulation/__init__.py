"""Runs many ranks in one process, on a virtual clock and with injected faults.

`simulator` has the public function `simulate`. `in_process` schedules the ranks and carries their
messages, and `faults` kills, freezes or disconnects them.
"""
