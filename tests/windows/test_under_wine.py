import shutil
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.models import ROOT

pytestmark = pytest.mark.windows
RIG = ROOT / "tests/rigs/windows_python"


def test_the_pass_under_wine():
    if not (home := subprocess.run([RIG, "folder"], stdout=subprocess.PIPE, text=True).stdout.strip()):
        pytest.skip("This is not Windows, and `tests/rigs/windows_python setup` hasn't been run")
    subprocess.run([RIG, "install"], check=True)
    with tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True) as folder:
        # The tests are copied alone, so that it is the installed project which they import.
        shutil.copytree(ROOT / "tests", Path(folder, "tests"), ignore=shutil.ignore_patterns("__pycache__", "exports"))
        Path(folder, "pytest.ini").write_text("[pytest]\nmarkers = windows\n")
        line = [RIG, "-m", "pytest", "tests/windows", "--confcutdir=tests/windows", "--basetemp=tmp", "-v"]
        line += ["--junitxml=report.xml", "--durations=0", "--durations-min=1"]
        done = subprocess.run(
            line, cwd=folder, input=b"", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=1200
        )
        print(done.stdout.decode("cp1252", "replace"))
        assert done.returncode == 0
        assert not ElementTree.parse(Path(folder, "report.xml")).findall(".//skipped")
