"""One module for each of Slurm's commands. Its `run` takes the arguments."""
