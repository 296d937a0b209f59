"""The scheduler process: the event loop and the periodic Celery tasks."""
