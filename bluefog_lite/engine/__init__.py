"""Runs operations: matches messages with calls, controls the flow of data and diagnoses stalls.

The layers above describe an operation as a `Task` (`task.py`) and pass it to the `Engine`
(`engine.py`). All ranks in this package are job ranks. `docs/architecture.md` has the terms.

One lock guards the state of the engine. It belongs to the `Matcher`, and only this package takes
it. Each class says whether its methods take the lock or expect the caller to hold it.
"""
