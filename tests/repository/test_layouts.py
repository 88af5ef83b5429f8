import shutil

import pytest

import ovserve
from ovserve.repository.layouts import check_complete, problems_in
from tests.support.classic import write_scaler
from tests.support.models import TOY, unpack
from tests.support.ovms import LLM_GRAPH


def test_a_folder_is_known_by_what_it_holds(tmp_path, toy):
    shutil.copytree(toy.folder, tmp_path / "ours/10")
    shutil.copytree(toy.folder, tmp_path / "ours/11.tmp")
    unpack("qwen2", tmp_path / "org/flat")
    write_scaler(tmp_path / "org/flat/model_cache", 1)
    unpack("qwen2", tmp_path / "org/flat/2")
    write_scaler(tmp_path / "ours/9", 1)
    (tmp_path / "pointer").mkdir()
    (tmp_path / "pointer/graph.pbtxt").write_text(LLM_GRAPH.replace('"./"', '"../org/flat"'))
    shutil.copytree(TOY, tmp_path / "checkpoint")
    repository = ovserve.Repository(tmp_path)
    kinds = {"org/flat@1": "export", "org/flat@2": "export", "ours@9": "classic", "ours@10": "converted"}
    assert [(str(v), v.kind) for v in repository.versions()] == [*kinds.items(), ("pointer@1", "export")]
    assert "convert it with `ovserve pull`" in problems_in(tmp_path / "checkpoint", expected=False)[0]
    assert problems_in(tmp_path / "org", expected=False) == []

    with pytest.raises(ovserve.ModelError, match="also holds org/flat@2"):
        repository.remove("org/flat@1")
    repository.remove("pointer")
    assert [str(version) for version in repository.versions()] == list(kinds)


def test_an_unfinished_download_is_not_a_model(tmp_path):
    (tmp_path / "m.lfswip").touch()
    with pytest.raises(ovserve.ModelError, match="unfinished download"):
        check_complete(tmp_path / "m")


def test_an_export_is_adopted_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("ovserve.repository.derived.user_cache_path", lambda _: tmp_path / "cache")
    export, copies = unpack("qwen2", tmp_path / "export"), []
    for changed in (False, False, True):
        if changed:
            (export / "config.json").touch()
        ovserve.LLM(export, tmp_path / "repo").close()
        (copy,) = tmp_path.glob("cache/derived/*/adopted-*")
        copies.append(copy)
    assert (copies[0] == copies[1] != copies[2], (tmp_path / "repo").exists()) == (True, False)
