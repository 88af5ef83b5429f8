"""OVMS's options for a model, and its graph.pbtxt. Only the commands that exist to edit a graph write to it."""
