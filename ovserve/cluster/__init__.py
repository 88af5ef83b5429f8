"""One model on many workers. Ray Serve places, restarts and scales them, and carries their messages."""
