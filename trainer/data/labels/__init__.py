"""Turning stored labels into classes, tags or values, in the same way for every format."""
