"""Drafts tokens for a step to check. A draft stands only if the sampler draws it anyway, so replies are unchanged."""
