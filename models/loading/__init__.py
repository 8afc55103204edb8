"""Load a network with its weights, preprocessing and labels."""
