"""The public operations: they check their arguments, and describe exchanges to the engine."""
