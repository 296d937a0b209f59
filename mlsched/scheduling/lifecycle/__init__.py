"""What each event does to a job or a node."""
