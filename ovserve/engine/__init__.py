"""Tokens in, tokens out: continuous batching over paged KV and slots of recurrent state."""
