"""Writes schemas, patterns and calls as grammars, in the notations that the engines read."""
