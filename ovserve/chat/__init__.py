"""Text in, text out: the chat template, the tokenizer, and the parsing of replies."""
