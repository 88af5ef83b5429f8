"""Speculative decoding. A draft token is accepted only if the sampler draws it anyway, so replies are unchanged."""
