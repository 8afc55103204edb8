"""Run a network's convolutions and linear layers in 8-bit integers."""
