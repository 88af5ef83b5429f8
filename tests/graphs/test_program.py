import numpy as np
from numba.core import types

from ovserve.graphs.kernels.compiler import Bytes, Longs, kernel
from ovserve.graphs.kernels.emitter import I8, I64, Value, emitted
from ovserve.graphs.kernels.program import Program, Team


@emitted(types.int64)
def _stack_pointer(e, _unused: Value):
    return Value(e, e.builder.ptrtoint(e.call("llvm.stacksave.p0", I8.as_pointer()).raw, I64))


def test_kernels_get_one_place_in_a_page_of_the_stack_however_they_are_reached():
    def report(first: int, _last: int, _scratch: Bytes, out: Longs) -> None:
        out[0] = _stack_pointer(first)

    def run_below(native_frames):
        return max(map(run_below, [native_frames - 1])) if native_frames else program.run() or int(out[0])

    program, out = Program(Team(1)), np.zeros(1, np.int64)
    (once := program.count()).set(1)
    program.add(kernel(report), once, 1, out)
    pointers = list(map(run_below, range(20)))
    assert len(set(pointers)) > 1 and len({pointer % 4096 for pointer in pointers}) == 1
