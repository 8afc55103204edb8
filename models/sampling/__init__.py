"""Run a network's dropout passes, computing only once what no dropout reaches."""
