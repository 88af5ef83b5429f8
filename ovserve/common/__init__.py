"""The types that the other packages pass to each other."""
