"""What the machine has, and who is using it."""
