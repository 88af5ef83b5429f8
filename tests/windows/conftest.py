"""The pass runs as it is on Windows. Elsewhere one test runs the whole of it under Wine."""

import sys

collect_ignore = ["test_under_wine.py" if sys.platform == "win32" else "test_pass.py"]
