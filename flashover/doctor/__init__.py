"""Checks of the fast path against the plain one, on the machine at hand."""
