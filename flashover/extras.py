"""Importing what only an optional extra installs."""

import importlib
from typing import Any

from flashover.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}. Install Flashover with its `{extra}` extra: flashover[{extra}]"
        ) from error
