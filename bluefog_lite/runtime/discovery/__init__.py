"""Finds out where this process runs: which launcher started it, and what devices its host has."""
