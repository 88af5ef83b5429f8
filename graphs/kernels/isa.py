"""The instruction sets that the kernels are written for."""

from dataclasses import dataclass
from functools import cache

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Isa:
    """What differs between instruction sets. One description of each tile serves them all."""

    name: str
    features: frozenset[str]
    lanes: int  # 32-bit lanes in a register
    vnni: bool  # has the four-way byte dot product
    integer_rows: int  # the tallest tiles that stay in registers
    float_rows: int

    @property
    def panel(self) -> int:
        """Output columns that one tile computes: two registers."""
        return 2 * self.lanes

    @property
    def native(self) -> bool:
        return self.features <= _target_features()


_AVX2 = frozenset({"avx2", "fma", "f16c"})

# The fastest comes first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512_vnni", _AVX2 | {"avx512bw", "avx512vnni"}, lanes=16, vnni=True, integer_rows=8, float_rows=8),
        Isa("avx_vnni", _AVX2 | {"avxvnni"}, lanes=8, vnni=True, integer_rows=4, float_rows=6),
        Isa("avx2", _AVX2, lanes=8, vnni=False, integer_rows=4, float_rows=6),
    )
}


def best_isa() -> Isa | None:
    """None on a CPU that the kernels don't cover."""
    return next((isa for isa in ISAS.values() if isa.native), None)


@cache
def _target_features() -> frozenset[str]:
    _triple, _cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))
