"""The life of a rank's process: finding its job, joining it, its settings, and leaving it."""
