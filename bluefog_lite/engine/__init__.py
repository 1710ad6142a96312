"""Runs operations: matches messages with calls, controls the flow of data and diagnoses stalls.

The layers above describe an operation as a `Task` (`task.py`) and pass it to the `Engine`
(`engine.py`). All ranks in this package are ranks of the whole job, never ranks within a group.

One lock guards the state of the engine. It belongs to the `Matcher`, and only this package takes
it. Each class says whether its methods take the lock or expect the caller to hold it.

Terms:

- *Task*: what a call asks for, as a list of steps. Each step is an *exchange* of payloads.
- *Operation*: a task that has started on this rank.
- *Key* and *count*: the name of a sequence of calls, and a call's sequence number in it. Together
  they are the `OpId`, which is the same on all ranks.
- *Matcher*: holds the engine's state, and gives each arriving message to its operation.
- *Frame*: a short run of bytes that a transport delivers whole and in order.
- *Message*: a frame that carries or announces a *payload*, which is the bytes of a tensor. Its
  *label* holds the key and the task's *description* (kind of operation, dtype, shape).
- *Inline*: a payload of up to 64 KiB that travels inside its message.
- *Pending send*: any other payload, kept until the peer has read it in place or *pulled* it.
- *Pool*: this rank's recycled buffers, which peers on the same host can read. A *ticket* tells a
  peer where in the pool a payload lies.
- *Sink*: consumes the payloads that a step receives, by mixing (a weighted sum) or copying them.
- *Rejection*: says that a rank will send nothing more for an operation. If it also *revokes*, the
  payloads that the rank has already offered are invalid.
- *Drive*: to poll the transports and advance the operations.
- *View* and *epoch*: the agreed list of live ranks, and its number. A lost rank starts a new epoch.
"""
