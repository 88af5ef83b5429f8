"""Proves a GPU against the CPU, in a process of its own, before any request is trusted to it."""
