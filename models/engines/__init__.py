"""The runtimes that can run the passes, one in each file, and the choice between them."""
