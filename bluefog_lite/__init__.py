"""Decentralized (gossip) training for PyTorch.

The public names are listed in `_api`. They load on first use, so that `bfrun` and
`bluefog_lite.topology` start without torch.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from bluefog_lite._api import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "topology":
            return importlib.import_module("bluefog_lite.topology")
        if name == "__all__" or not name.startswith("_"):
            api = vars(importlib.import_module("bluefog_lite._api"))
            public = sorted(key for key in api if not key.startswith("_"))
            globals().update({key: api[key] for key in public}, __all__=public)
        if name in globals():
            return globals()[name]
        raise AttributeError(f"module 'bluefog_lite' has no attribute {name!r}")

    def __dir__():
        return [*__getattr__("__all__"), "__version__"]
