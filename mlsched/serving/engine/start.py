"""`python start.py FD ORDER`: an engine, in a Python that need not have mlsched installed."""

import importlib.util
import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    package = os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py")
    spec = importlib.util.spec_from_file_location("mlsched", package)
    assert spec
    assert spec.loader
    sys.modules["mlsched"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    from mlsched.serving.engine.host import main

    main(*sys.argv[1:])
