import shutil

import numpy as np
import pytest

from ovserve.backends.classic import ClassicBackend
from ovserve.common.config import ClassicConfig
from ovserve.common.tensors import Tensor
from ovserve.errors import ModelError
from ovserve.graphs.runtime import ops, ov
from tests.support.classic import write_scaler


def test_string_ops_go_to_the_cpu_whatever_is_asked(toy, tmp_path):
    engine = ClassicBackend(toy.folder / "openvino_tokenizer.xml", ClassicConfig("GPU.7")).start()
    outputs = engine.call({engine.signature.inputs[0].name: Tensor.of_texts(["<|im_end|>"])}).result()
    assert outputs["input_ids"].values() == [2024]
    with pytest.raises(ModelError, match="no device 'GPU"):
        ClassicBackend(write_scaler(tmp_path, 1), ClassicConfig("GPU.7"))


def test_a_model_that_would_share_state_among_clients_is_refused(tmp_path):
    x = ops.parameter([1], np.float32)
    total = ops.add(ops.read_value(ops.constant([0], np.float32), "total"), x)
    ov.save_model(ov.Model([ops.result(total)], [ops.assign(total, "total")], [x]), tmp_path / "model.xml")
    with pytest.raises(ModelError, match="stateful"):
        ClassicBackend(tmp_path, ClassicConfig())


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (lambda folder: (folder / "model.bin").write_bytes(b"x"), {}, "incomplete or corrupt"),
        (lambda folder: shutil.copy(folder / "model.xml", folder / "b.xml"), {}, "several models"),
        (bool, {"shape": "(1,4)"}, "doesn't take that shape"),
        (bool, {"shape": {"z": "(1,3)"}}, "inputs, which are x"),
        (bool, {"plugin_config": {"COLOUR": "red"}}, "COLOUR"),
    ],
)
def test_faults_are_named(tmp_path, damage, settings, message):
    damage(write_scaler(tmp_path, 1))
    with pytest.raises(ModelError, match=message):
        ClassicBackend(tmp_path, ClassicConfig("CPU", **settings)).start()
