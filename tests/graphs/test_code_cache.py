"""A kernel is compiled again when anything that its code may hold has changed."""

import os
import subprocess
import sys

from tests.support.models import ROOT

FILES = {
    "__init__.py": "",
    "sizes.py": "SIZE = 1",
    "unrelated.py": "",
    "shapes.py": "from sample import (\n    sizes as named,  # a module\n)\nWIDTH = 10 * named.SIZE",
    "__main__.py": "from sample.kernels import compiled\nprint(compiled.ctypes(), bool(compiled.cache_hits))",
    "kernels.py": """
from ovserve.graphs.kernels.compiler import kernel
from sample.shapes import WIDTH

@kernel
def compiled() -> int:
    return WIDTH
""",
}


def test_a_constant_that_is_imported_at_second_hand_counts(tmp_path):
    def run():
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-B", "-m", "sample"], cwd=ROOT, env=variables, text=True)

    (package := tmp_path / "sample").mkdir()
    for name, text in FILES.items():
        (package / name).write_text(text)
    assert run() == "10 False\n"
    (package / "unrelated.py").write_text("SIZE = 2")
    assert run() == "10 True\n"
    (package / "sizes.py").write_text("SIZE = 2")
    assert run() == "20 False\n"
