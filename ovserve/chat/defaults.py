"""The sampling settings of a model that names none of its own."""

from collections.abc import Mapping
from typing import Any

from ovserve.graphs.architecture import SamplingDefaults
from ovserve.graphs.families import family_of

# Drawing from the whole vocabulary makes a small model ramble.
_ANY_FAMILY = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}


def family_sampling(config: Mapping[str, Any], *, thinking: bool) -> SamplingDefaults:
    family = family_of(config)
    return (family and family.sampling(config, thinking=thinking)) or _ANY_FAMILY
