"""The cluster file: a model, a topology, and what each of its roles runs on."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ovserve.common.config import EngineConfig, parse_size, read_toml
from ovserve.engine.scheduler import PREFILL_TOKENS_BESIDE_DECODES

Count = Annotated[int, Meta(ge=1)]
RoleName = Literal["combined", "decode", "prefill", "encode"]
# The first role takes the requests. Decode sends long prompts to prefill, and all send images to encode.
TOPOLOGIES: dict[str, tuple[RoleName, ...]] = {
    "aggregated": ("combined",),
    "routed": ("combined",),
    "P/D": ("decode", "prefill"),
    "E/PD": ("combined", "encode"),
    "E/P/D": ("decode", "prefill", "encode"),
}
_FOR_RAY = ("replicas", "max_replicas", "cpus", "resources")


class Role(Struct, frozen=True, forbid_unknown_fields=True):
    replicas: Count = 1
    max_replicas: Count | None = None
    cpus: Annotated[float, Meta(ge=0.01)] | None = None
    resources: dict[str, Annotated[float, Meta(gt=0)]] = msgspec.field(default_factory=dict)
    # The rest are fields of `EngineConfig`.
    device: str = EngineConfig.device
    threads: Count | None = None
    memory_limit: str | None = None
    cache_limit: str | None = None
    max_sequences: Count = EngineConfig.max_sequences
    prefix_cache: bool = EngineConfig.prefix_cache
    speculation: bool = EngineConfig.speculation
    exact: bool = EngineConfig.exact

    def __post_init__(self) -> None:
        if self.most_replicas < self.replicas:
            raise ValueError("`max_replicas` is less than `replicas`")
        if 0 in (self.settings["memory_limit"], self.settings["cache_limit"]):
            raise ValueError("A limit of 0 is too small")

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if name not in _FOR_RAY}
        return given | {name: given[name] and parse_size(given[name]) for name in ("memory_limit", "cache_limit")}


class Cluster(Struct, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1)]
    topology: str
    address: Annotated[str, Meta(min_length=1)] | None = None  # of a Ray cluster to join
    context_length: Count | None = None
    image_pixels: Count | None = None
    local_prompt_tokens: Annotated[int, Meta(ge=0)] = PREFILL_TOKENS_BESIDE_DECODES
    combined: Role | None = None
    decode: Role | None = None
    prefill: Role | None = None
    encode: Role | None = None

    def __post_init__(self) -> None:
        if not (name := next((name for name in TOPOLOGIES if name.lower() == self.topology.lower()), None)):
            raise ValueError(f"`topology` must be one of {', '.join(TOPOLOGIES)}")
        self.topology = name
        for role in {role for roles in TOPOLOGIES.values() for role in roles} - set(TOPOLOGIES[name]):
            if getattr(self, role):
                raise ValueError(f"{name} has no [{role}]; its roles are {' and '.join(TOPOLOGIES[name])}")

    @property
    def roles(self) -> dict[RoleName, Role]:
        return {name: getattr(self, name) or Role() for name in TOPOLOGIES[self.topology]}

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the server that takes the requests, which the roles start from."""
        first = next(iter(self.roles.values()))
        given = {"context_length": self.context_length, "image_pixels": self.image_pixels}
        limits = {"max_sequences": first.max_sequences * first.most_replicas, "device": "CPU"}
        return {name: value for name, value in given.items() if value} | limits


def even_share(nodes: list[float], cluster: Cluster) -> float:
    """The most CPUs that every replica can have, with none too large for the smallest node."""
    count = sum(role.most_replicas for role in cluster.roles.values())
    shares = sorted((cpus / replicas for cpus in nodes or [count] for replicas in range(1, count + 1)), reverse=True)
    share = min([shares[count - 1], *nodes])
    return math.floor(share) or max(1, math.floor(share * 100)) / 100


def read_cluster(path: Path) -> Cluster:
    """A model's folder is relative to the file."""
    cluster = read_toml(path, Cluster)
    if (beside := path.parent / cluster.model).is_dir():
        cluster.model = str(beside)
    return cluster
