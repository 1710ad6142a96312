"""Makes the Python processes that the tests start about a third quicker.

Importing torch creates half a million objects that live for ever. The garbage collector would scan
them again and again, and once more at exit, so whatever survives an import is set aside.
"""

import gc
import sys


def _freeze_during_imports(phase, _):
    frame = sys._getframe() if phase == "stop" else None
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame is not None:
        gc.freeze()


gc.set_threshold(20_000)
gc.callbacks.append(_freeze_during_imports)
