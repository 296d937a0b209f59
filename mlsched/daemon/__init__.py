"""What the long-running roles share: logging, Celery and Flower."""
