"""`python -m mlsched`."""

from mlsched.cli.main import main

raise SystemExit(main())
