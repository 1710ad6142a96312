"""Asynchronous push-sum: U ← C(U − aG(X)), w ← Cw, X = U/w, with C as the messages happen to fall.

It is stochastic gradient push (Assran et al. 2019), without rounds. The columns of C sum to 1, so
ΣU and Σw are kept, and no rank waits for another. `mailboxes.Shares` has U and w.
"""

from bluefog_lite.optim.rules.base import Step, UpdateRule


class AsyncPushSum(UpdateRule):
    overlaps = True  # the snapshot tells this rank's step from the user's own edits
    default_topology = "exponential"
    refuses = ("hierarchical", "global_average_every", "compression")
    remembers_parameters = True  # in the shares that wait in its windows
    _has_independent_state = True

    def step(self, step: Step) -> None:
        step.adapt()
        step.combine()
