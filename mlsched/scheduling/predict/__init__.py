"""What a job's reports and its family's history say about its future."""
