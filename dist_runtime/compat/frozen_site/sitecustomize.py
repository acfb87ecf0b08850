"""Runs as a Python below a rank starts. That may be any version, in any environment."""

import importlib
import os
import sys

try:
    if sys.version_info[:2] >= (3, 10) and "DIST_RUNTIME_FROZEN" in os.environ:
        importlib.import_module("dist_runtime_freezing").freeze_child()
finally:
    # Make way for the environment's own sitecustomize, which this one hides.
    sys.path.remove(os.path.dirname(__file__))
    _this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError:
        sys.modules[__name__] = _this
