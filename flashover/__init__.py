"""Flashover measures how easily a model is fooled or copied."""

__version__ = "0.2.0"
