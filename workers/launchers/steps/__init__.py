"""Job steps: what `srun` does inside a job."""
