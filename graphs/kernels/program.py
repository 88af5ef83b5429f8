"""A list of kernel calls that a team of threads runs without returning to Python.

A kernel is `kernel(first, last, scratch, *arguments)` and does jobs `first` to `last` of its call.
Threads claim jobs until none is left, then wait for the call to finish. No thread has a fixed share,
so a slow core or a late thread delays nobody, and one thread alone can do everything.
"""

import mmap
from dataclasses import dataclass
from functools import cache

import numpy as np
from llvmlite import ir
from numba.core import types

from ovserve.graphs.kernels.compiler import Bytes, Kernel, Longs, at, callable_kernel
from ovserve.graphs.kernels.emitter import I8, I32, I64, Emitter, Value, emitted
from ovserve.graphs.kernels.memory import reserve, round_up
from ovserve.system import posix
from ovserve.system.threads import ThreadPool

_MAX_ARGUMENTS = 20
_COUNTER_STRIDE = 16  # two cache lines for each call, one for each of its counters
_SPINS_BEFORE_YIELD = 200
_SCRATCH_BYTES = 4 << 20
# Prefill is about 6% slower on Zen 5 when a thread's stack pointer lies a few hundred bytes above the start of a
# page. Where it lies depends on the Python code that led here, so each thread moves it to one place.
_PAGE_BYTES, _STACK_OFFSET = 4096, 2944


class Team:
    """The caller and `threads - 1` helpers, each with its own scratch memory. The helpers end with the team."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.helpers = ThreadPool(threads - 1, "ovserve-kernel")
        self.scratch = reserve((threads, _SCRATCH_BYTES), np.uint8)

    def widen(self, size: int) -> None:
        """Makes room for a kernel whose scratch grows with the step, by this many bytes."""
        if self.scratch.shape[1] < (width := round_up(_SCRATCH_BYTES + size, mmap.PAGESIZE)):
            self.scratch = reserve((self.threads, width), np.uint8)


@dataclass(frozen=True)
class Count:
    """A size that changes with each step. Kernels get its address."""

    sizes: np.ndarray
    index: int

    def get(self) -> int:
        return int(self.sizes[self.index])

    def set(self, value: int) -> None:
        self.sizes[self.index] = value


Argument = np.ndarray | Count | int


class Program:
    _MAX_COUNTS = 64

    def __init__(self, team: Team) -> None:
        self._team = team
        self._sizes = np.zeros(self._MAX_COUNTS, np.int64)
        self._counts = 0
        self._calls: list[list[int]] = []
        self._jobs: list[tuple[int, int]] = []
        self._arrays: list[np.ndarray] = []  # the calls hold only their addresses
        self._tables: tuple[np.ndarray, np.ndarray] | None = None

    def count(self) -> Count:
        self._counts += 1
        return Count(self._sizes, self._counts - 1)

    def add(self, function: Kernel, count: Count, jobs_each: int, *arguments: Argument) -> None:
        """Append a call that has `count * jobs_each` jobs."""
        expected = len(function.ctypes.argtypes) - 3
        if len(arguments) != expected or expected > _MAX_ARGUMENTS:
            raise TypeError(f"{function.__name__} takes {expected} arguments, got {len(arguments)}")
        words = [self._word(argument) for argument in arguments]
        self._calls.append([function.address, *words, *[0] * (_MAX_ARGUMENTS - len(words))])
        self._jobs.append((count.index, jobs_each))
        self._tables = None

    def run(self) -> None:
        if self._tables is None:
            self._tables = np.array(self._calls, np.int64), np.array(self._jobs, np.int64).T.copy()
        calls, (count_indices, jobs_each) = self._tables
        jobs = self._sizes[count_indices] * jobs_each
        # The counters are new for each run, so a helper that wakes after the end finds nothing to do.
        counters = np.zeros((len(calls), _COUNTER_STRIDE), np.int64)
        work, team = _work(), self._team

        def join(thread: int) -> None:
            work(calls, len(calls), jobs, counters, team.scratch[thread], team.threads)

        for thread in range(1, team.threads):
            team.helpers.submit(join, thread)
        join(0)

    def _word(self, argument: Argument) -> int:
        if isinstance(argument, Count):
            argument = argument.sizes[argument.index :]
        if isinstance(argument, np.ndarray):
            self._arrays.append(argument)
            return argument.ctypes.data
        return argument


@emitted(types.int64)
def _fetch_add(e: Emitter, counter: Value, amount: Value) -> Value:
    return Value(e, e.builder.atomic_rmw("add", counter.view(I64.as_pointer()).raw, amount.raw, "acq_rel"))


@emitted(types.int64)
def _read(e: Emitter, counter: Value) -> Value:
    return Value(e, e.builder.load_atomic(counter.view(I64.as_pointer()).raw, "acquire", 8))


@emitted()
def _wait(e: Emitter, spins: Value) -> None:
    e.call("llvm.x86.sse2.pause", ir.VoidType())
    # The thread that holds the last job may be waiting for this core.
    with e.when(spins, ">", _SPINS_BEFORE_YIELD):
        e.call(posix.YIELD, I32)


@emitted()
def _place_stack(e: Emitter) -> None:
    """Moves the stack pointer down to `_STACK_OFFSET` in a page, until the calling function returns."""
    builder, flag = e.builder, ir.IntType(1)
    pointer = builder.ptrtoint(e.call("llvm.stacksave.p0", I8.as_pointer()).raw, I64)
    distance = builder.and_(builder.sub(pointer, I64(_STACK_OFFSET)), I64(_PAGE_BYTES - 1))
    gap = builder.alloca(I8, builder.add(distance, I64(1)))
    volatile_write = builder.module.declare_intrinsic("llvm.memset", [gap.type, I64])  # or the gap would be removed
    builder.call(volatile_write, [gap, I8(0), I64(1), flag(1)])


@emitted()
def _call(e: Emitter, call: Value, first: Value, last: Value, scratch: Value) -> None:
    # On x86-64 pointers travel as integers do, and a function ignores arguments past its own.
    address, *words = [(call + 8 * index).load(I64) for index in range(1 + _MAX_ARGUMENTS)]
    arguments = [value.raw for value in (first, last, scratch, *words)]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    e.builder.call(e.builder.inttoptr(address.raw, signature.as_pointer()), arguments)


@cache
def _work() -> Kernel:
    def work(calls: Longs, call_count: int, jobs: Longs, counters: Longs, scratch: Bytes, threads: int) -> None:
        _place_stack()
        for index in range(call_count):
            total = jobs[index]
            claimed = at(counters, index * _COUNTER_STRIDE)
            finished = at(claimed, _COUNTER_STRIDE // 2)
            while _read(claimed) < total:
                # Long runs stream well; short ones at the end let the threads finish together.
                size = max(1, (total - _read(claimed)) // (2 * threads))
                first = _fetch_add(claimed, size)
                last = min(first + size, total)
                if first < last:
                    _call(at(calls, index * (1 + _MAX_ARGUMENTS)), first, last, scratch)
                    _fetch_add(finished, last - first)
            spins = 0
            while _read(finished) < total:
                _wait(spins)
                spins += 1

    return callable_kernel(work)
