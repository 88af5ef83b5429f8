"""`python -m ovserve`."""

import sys

from ovserve.cli.main import main

sys.exit(main())
