"""Find image files, decode them, and prepare their pixels for a network."""
