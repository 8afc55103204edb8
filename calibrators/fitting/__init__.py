"""Fit maps, corrections and guarantees to validation logits, and measure the result on held-out rows."""
