"""Training the learned policies in the simulator."""
