"""Times any server that speaks OpenAI's chat API."""
