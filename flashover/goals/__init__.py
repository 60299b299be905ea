"""What counts as fooled."""
