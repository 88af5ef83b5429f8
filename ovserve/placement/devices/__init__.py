"""Each device describes itself to the planner: what it runs, its steps, its caches, and what they cost."""
