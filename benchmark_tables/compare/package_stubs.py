"""Stubs the missing packages that nnU-Net imports but the timed workloads never call."""

import importlib.util
import sys
from unittest.mock import MagicMock

UNUSED_PACKAGES = {
    "SimpleITK": [],
    "blosc2": [],
    "cc3d": [],
    "matplotlib": ["pyplot"],
    "pandas": [],
    "safetensors": ["torch"],
    "seaborn": [],
    "sklearn": ["model_selection"],
    "tifffile": [],
}

for package, modules in UNUSED_PACKAGES.items():
    if importlib.util.find_spec(package) is None:
        for name in (package, *(f"{package}.{module}" for module in modules)):
            sys.modules[name] = MagicMock(__spec__=None)
