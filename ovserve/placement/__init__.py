"""Decides where each stage runs and how large the caches are, then loads the model within that plan."""
