"""The server, and a thin adapter for each protocol that it speaks."""
