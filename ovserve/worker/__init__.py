"""A model's engine in a process of its own, so that a driver abort or a lack of memory ends that model alone."""
