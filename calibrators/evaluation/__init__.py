"""Compare every method and approach on one validation set, and report the result."""
