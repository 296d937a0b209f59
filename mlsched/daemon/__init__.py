"""What the long-running roles share: logging and Celery."""
