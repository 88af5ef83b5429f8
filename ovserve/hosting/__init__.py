"""Keeps a server's models loaded: versions, swaps, memory, queues and restarts."""
