"""Copying a model from its answers alone."""

from flashover.lightning_modules.extraction.module import Extraction

__all__ = ["Extraction"]
