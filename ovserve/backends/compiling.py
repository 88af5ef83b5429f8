"""Reads and compiles a model that OpenVINO runs whole."""

import logging
from pathlib import Path
from typing import Any

from ovserve.backends.backend import Needs, choose_device
from ovserve.common.config import DeviceConfig
from ovserve.errors import DamagedError, ModelError, reason_for
from ovserve.graphs.runtime import ov, text_core

logger = logging.getLogger(__name__)


class WholeModel:
    def __init__(self, file: Path, settings: DeviceConfig) -> None:
        self._file, self._settings = file, settings
        try:
            # A mapped file that its owner overwrites would change the weights under a running model.
            self.model = text_core().read_model(file, config={"ENABLE_MMAP": False})
        except RuntimeError as error:
            raise DamagedError(f"{file} is incomplete or corrupt ({reason_for(error)}); copy it again.") from error
        nodes = self.model.get_ops()
        self._size = sum(node.get_byte_size() for node in nodes if node.get_type_name() == "Constant")
        self.handles_text = any(map(_handles_text, nodes))
        self.device, self._gpu = choose_device("CPU" if self.handles_text else settings.device)
        if self.handles_text and settings.device not in ("AUTO", "CPU"):
            logger.info("%s has string ops, which only the CPU runs.", file)

    def needs(self) -> Needs:
        return Needs.of_weights(self._size, self._gpu)

    def compile(self) -> ov.CompiledModel:
        settings, properties = self._settings, dict[str, Any]()
        if settings.threads and self.device == "CPU":
            properties["INFERENCE_NUM_THREADS"] = settings.threads
        if settings.exact:
            properties["EXECUTION_MODE_HINT"] = "ACCURACY"
        try:
            compiled = text_core().compile_model(self.model, self.device, properties | settings.plugin_config)
        except RuntimeError as error:
            raise ModelError(f"OpenVINO can't compile {self._file} for {self.device} ({reason_for(error)}).") from error
        logger.info("%s runs on %s", self._file, self.device)
        del self.model
        return compiled


def _handles_text(node: ov.Node) -> bool:
    """Older tokenizers take their strings packed in bytes, but their ops are still an extension's."""
    return node.get_type_info().version_id == "extension" or any(
        output.get_element_type() == ov.Type.string for output in node.outputs()
    )
