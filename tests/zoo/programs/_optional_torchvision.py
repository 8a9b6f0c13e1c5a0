"""Stands in for torchvision where there is none. timm imports it, and the zoo uses none of it."""

import importlib.machinery
import importlib.util
import sys
from unittest import mock

if importlib.util.find_spec("torchvision") is None:
    for part in ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"):
        name = f"torchvision{part}"
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
