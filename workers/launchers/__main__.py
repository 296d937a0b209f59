"""The entry of every process that a launcher starts: `python launchers ROLE ARGUMENTS...`."""

import importlib
import os
import sys

if __name__ == "__main__":
    packages, node_code = os.path.split(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    sys.path = [path for path in sys.path if path != os.path.dirname(__file__)] + [packages]
    module = importlib.import_module(f"{node_code}.launchers.{sys.argv[1]}")
    try:
        status = module.main(sys.argv[2:])
    except (OSError, EOFError) as error:
        print(f"mlsched: {str(error) or 'the first task has gone'}", file=sys.stderr, flush=True)
        status = 127 if isinstance(error, FileNotFoundError) else 1
    os._exit(status)
