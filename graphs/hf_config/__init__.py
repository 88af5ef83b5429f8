"""Reads the settings of a `config.json` that many families share."""
