"""Decides whether a candidate does what its reference does, before it is timed and while it is."""
