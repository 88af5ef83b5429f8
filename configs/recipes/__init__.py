"""One compression recipe for each precision."""
