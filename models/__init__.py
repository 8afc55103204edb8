"""Networks, images and Monte Carlo dropout: everything up to raw logits shaped [N, L, C]."""
