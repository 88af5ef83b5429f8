"""Turns a Hugging Face checkpoint into a folder of OpenVINO IR, without torch or tracing."""
