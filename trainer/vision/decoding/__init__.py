"""Turning image files into pixels, finding those that cannot be read, and keeping the result in the pack."""
