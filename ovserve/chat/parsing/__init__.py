"""Reads a reply as it is generated: thinking, answer and tool calls."""
