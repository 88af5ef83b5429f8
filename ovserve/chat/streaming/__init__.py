"""Turns the tokens of a reply into deltas as they arrive."""
