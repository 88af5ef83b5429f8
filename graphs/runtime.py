"""OpenVINO, imported with telemetry off. Everything else imports it from here."""

import sys
from functools import cache

# OpenVINO and NNCF report usage whenever this package can be imported, and use a stub when it can't.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
import openvino.opset15 as ops  # noqa: E402

__all__ = ["core", "ops", "ov", "text_core"]


@cache
def core() -> ov.Core:
    return ov.Core()


@cache
def text_core() -> ov.Core:
    # Importing this makes each new Core load the string ops that tokenizer IR needs.
    import openvino_tokenizers  # noqa: F401

    return ov.Core()
