"""Runs a step on a device, and holds the caches' tensors there."""
