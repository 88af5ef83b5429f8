"""What runs the models that have no graph of ours: other LLMs, encoders and classic tensor models."""
