"""What both backends suggest when a source has sent nothing. See `Task.advice`."""

WEIGHTS = "src_weights here must mirror dst_weights there."
MACHINE_WEIGHTS = "src_machine_weights here must mirror dst_machine_weights there."
RANKS = "src_ranks here must mirror dst_ranks there."
STEPS = "All ranks must take the same steps, on the same topology."
