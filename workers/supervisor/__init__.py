"""The process that owns one running task. Standard library only."""
