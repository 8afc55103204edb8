"""Train a dropout network on folders of images."""
