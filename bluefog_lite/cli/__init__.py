"""The two commands: `bfrun` starts a job (see `launch/`), and `bluefog` runs a tool (see `tools/`).

Modules here import torch only inside the functions that need it, so that the commands start fast.
"""
