from dataclasses import fields

import pytest

from ovserve.cluster.config import Role
from ovserve.common.config import SETTINGS, ClassicConfig, EncoderConfig, EngineConfig, ModelConfig
from ovserve.ovms.options import _READERS
from ovserve.repository.layouts import Version
from ovserve.worker import messages


def test_a_setting_reaches_each_backend_that_has_it_and_no_other(tmp_path):
    config = ModelConfig.of(device=" gpu", context_length=9, media_hosts=("a",), pooling="cls", shape="(1)")
    assert config.updated(task="rerank").updated(threads=3) == ModelConfig(
        "rerank",
        EngineConfig("GPU", threads=3, context_length=9, media_hosts=("a",)),
        EncoderConfig("GPU", threads=3, context_length=9, pooling="cls"),
        ClassicConfig("GPU", threads=3, shape="(1)"),
    )
    frame = messages.encode(messages.Open(Version("m", 1, tmp_path), config, 0, 0, None))
    assert messages.decode(frame[messages.HEADER_BYTES :]).config == config


def test_unknown_settings_and_bad_counts_are_named():
    with pytest.raises(TypeError, match="colour"):
        ModelConfig.of(colour="red")
    with pytest.raises(ValueError, match="step_tokens must be at least 1"):
        ModelConfig.of(step_tokens=0)


def test_every_ovms_option_and_cluster_key_is_a_setting():
    assert {name for name, _ in _READERS.values()} <= SETTINGS
    assert Role().settings.keys() <= {field.name for field in fields(EngineConfig)}
