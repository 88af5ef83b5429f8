"""The operating system: processes, signals, memory, files and streams. It knows nothing of models."""
