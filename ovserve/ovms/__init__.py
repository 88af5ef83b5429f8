"""OVMS's options and files. Only the commands that exist to edit a file write to it."""
