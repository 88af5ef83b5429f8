"""OpenVINO, imported with telemetry off. Everything else imports it from here."""

import sys
from functools import cache

from ovserve.system import posix

posix.require_cpp_runtime()
# OpenVINO and NNCF report usage whenever this package can be imported, and use a stub when it can't.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
import openvino.opset15 as ops  # noqa: E402

__all__ = ["EXACT_PROPERTIES", "core", "ops", "ov", "text_core"]

# Activations stay in float32, as exact mode asks.
EXACT_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


@cache
def core() -> ov.Core:
    return ov.Core()


@cache
def text_core() -> ov.Core:
    # Importing this makes each new Core load the string ops that tokenizer IR needs.
    import openvino_tokenizers  # noqa: F401

    return ov.Core()
