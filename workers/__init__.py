"""The node process: Celery tasks, supervisors and the hardware monitor."""
