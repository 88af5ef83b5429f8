"""Tokens in, tokens out: continuous batching over paged KV and rows of recurrent state."""
