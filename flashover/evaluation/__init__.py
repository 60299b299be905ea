"""Samples in, records out, and every figure made from records. Reading records and their figures imports no torch."""
