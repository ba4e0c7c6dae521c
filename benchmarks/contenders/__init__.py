"""The training loops that speed.py compares. Each takes a `Work`, and gives the times of its marks."""
