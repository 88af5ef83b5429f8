"""Takes the weights of an optimum-intel export as they are, finding each by its place in the graph."""
