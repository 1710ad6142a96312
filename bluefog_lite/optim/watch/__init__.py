"""Watches the script and its model, for what happens outside the update rule's equations."""
