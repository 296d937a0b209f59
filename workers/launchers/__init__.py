"""What runs in the tasks of MPI, Spark and batch script jobs. Standard library only."""
