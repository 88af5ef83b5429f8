"""Texts that were written for ovserve: one to calibrate on, and others to compare precisions on."""
