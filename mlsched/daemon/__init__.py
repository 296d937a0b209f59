"""What the long-running processes share: logging, Celery, threads and signals."""
