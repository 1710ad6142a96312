"""Saves and restores the training state of all ranks.

`saving.py` and `loading.py` hold the public functions, and `manager.py` builds on both. A save
writes `files.py` and `shards.py`, and then `manifest.py`. A load finds and checks them through
`stored.py`, and takes their `mean.py` if the ranks have changed.
"""
