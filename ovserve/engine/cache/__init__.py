"""Who holds which KV blocks and state slots. It deals in their numbers, and sees no tensors."""
