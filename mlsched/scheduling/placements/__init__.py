"""Ways to choose among the nodes on which a task fits."""
