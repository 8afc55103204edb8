"""A random sample of the traffic, the labels that people give it, and what those labels show."""
