"""The check of imports can fail."""

import runpy

import pytest

from tests.support.models import ROOT

FAULTS = {
    "ovserve/repository/names.py": "def late():\n    import ovserve.placement.gpus",
    "ovserve/ovms/options.py": "if TYPE_CHECKING:\n    from ovserve.hosting.host import ModelHost",
    "ovserve/worker/messages.py": "from ovserve.worker import client",
    "ovserve/placement/gpus.py": "import ovserve.chat.model",
    "ovserve/unplaced.py": "",
}
REPORTS = [
    "ovserve.repository is not allowed to import ovserve.placement",
    "ovserve.ovms is not allowed to import ovserve.hosting",
    "No cycles are allowed in ovserve.worker",
    "ovserve.placement is not allowed to import ovserve.chat",
    "- ovserve.unplaced",
]


@pytest.mark.slow
def test_each_kind_of_wrong_import_is_named(tmp_path, capfd):
    pytest.importorskip("importlinter")
    lint = runpy.run_path(ROOT / "scripts/lint.py")
    lint["lay_out"](tmp_path)
    assert lint["imports_pass"](tmp_path)
    for name, fault in FAULTS.items():
        with (tmp_path / name).open("a") as file:
            print(fault, file=file)
    assert not lint["imports_pass"](tmp_path)
    printed = capfd.readouterr().out
    assert [report for report in REPORTS if report not in printed] == []
