"""The learned policies, and their training in the simulator."""

import os

# The networks are small, so more threads would only spin. NumPy reads this when it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
