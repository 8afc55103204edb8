"""Read logits and labels from the files that people save them in."""
