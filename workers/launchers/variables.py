"""The environment variables through which a launcher is given its job.

A launcher cannot import mlsched, which has most of these names too. A test holds them equal.
"""

CONTROL_VARIABLE = "MLSCHED_CONTROL_DIR"
SECRET_VARIABLE = "MLSCHED_LAUNCHER_SECRET"
#: A batch script's text, and where its output goes.
SCRIPT_VARIABLE, FILES_VARIABLE = "MLSCHED_SCRIPT", "MLSCHED_SCRIPT_FILES"
