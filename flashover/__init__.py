"""Flashover measures how easily a model is fooled or copied."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashover.auditing import audit

__all__ = ["audit"]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    """`audit` needs torch, which the command's help and its reports do without."""
    if name == "audit":
        return importlib.import_module("flashover.auditing").audit
    raise AttributeError(f"module 'flashover' has no attribute {name!r}")
