"""Find the map that gives validation labels the highest likelihood, and judge it on held-out rows."""
