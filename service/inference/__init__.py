"""From images or logits to an answer."""
