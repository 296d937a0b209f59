"""Slurm's commands and batch scripts, on top of the api.

`srun` inside a job uses `options`, `flags`, `values`, `hostlist`, `filenames` and `programs`, so
those need only the standard library.
"""
