"""Describes models as Ollama's `tags`, `show` and `ps` do, without loading them."""

import hashlib
import time
from contextlib import suppress

from ovserve.catalog.scanning import Candidate
from ovserve.chat.formats import detect_format
from ovserve.common.manifest import CONFIG, MANIFEST
from ovserve.converters.source import FolderSource
from ovserve.converters.tasks import read_task
from ovserve.converters.text_settings import read_template
from ovserve.errors import ModelError
from ovserve.hosting.instance import Instance
from ovserve.protocols.http import Json
from ovserve.protocols.ollama.replies import timestamp

_FOR_EVER = 100 * 365 * 86400


def tag(candidate: Candidate) -> Json:
    version, size, precision, family = candidate.version, 0, "", ""
    with suppress(ModelError, OSError):  # one that is damaged is still listed
        size, precision = version.size, origin.precision if (origin := version.origin) else ""
        family = (
            str(FolderSource(version.files).read_json(CONFIG).get("model_type")) if candidate.kind != "classic" else ""
        )
    details = {"parent_model": "", "format": "openvino", "family": family, "families": [family], "parameter_size": ""}
    return {
        "name": version.name,
        "model": version.name,
        "modified_at": timestamp(candidate.modified),
        "size": size,
        "digest": hashlib.sha256(candidate.stamp.encode()).hexdigest(),
        "details": details | {"quantization_level": precision},
    }


def show(candidate: Candidate, context_length: int | None) -> Json:
    """`context_length` is what a request will get."""
    tagged, files = tag(candidate), candidate.version.files
    template, capabilities, family = "", list[str](), tagged["details"]["family"]
    if candidate.kind != "classic":
        source = FolderSource(files)
        template, task = read_template(source) or "", candidate.config.task or read_task(source)
        sees = source.has("vision.xml" if source.has(MANIFEST) else "openvino_vision_embeddings_pos_model.xml")
        thinks = detect_format(template).thinking.start in template
        able = {"completion": True, "tools": template, "thinking": thinks, "vision": sees}
        capabilities = (
            [name for name in able if able[name]] if task == "generation" else ["embedding"] * (task == "embeddings")
        )
    return {
        "modelfile": "",
        "parameters": f"num_ctx {context_length}" if context_length else "",
        "template": template,
        "details": tagged["details"],
        "model_info": {
            "general.architecture": family,
            "general.basename": tagged["name"],
        }
        | ({f"{family}.context_length": context_length} if context_length else {}),
        "capabilities": capabilities,
        "modified_at": tagged["modified_at"],
    }


def running(instance: Instance, idle_seconds: float, context_length: int | None) -> Json:
    left = min(idle_seconds, _FOR_EVER) - (0 if instance.users else time.monotonic() - instance.last_used)
    sizes = {"size": instance.needs.ram + instance.needs.on_gpu, "size_vram": instance.needs.on_gpu}
    return (
        tag(instance.candidate)
        | sizes
        | {"expires_at": timestamp(time.time() + left), "context_length": context_length or 0}
    )
