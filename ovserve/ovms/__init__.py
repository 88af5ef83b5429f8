"""Reads OVMS's command lines and files. None of them is ever rewritten."""
