"""Saves and restores the training state of all ranks."""
