"""The `ovserve` command."""
