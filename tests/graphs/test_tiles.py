"""The integer products, on every instruction set. VNNI is spelled out in plain IR where the CPU lacks it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from ovserve.graphs.kernels import linear
from ovserve.graphs.kernels.isa import ISAS
from ovserve.graphs.kernels.memory import Arena
from ovserve.graphs.kernels.program import Program, Team
from ovserve.graphs.weights import Matrix, Tensor, pack_nibbles
from tests.support.forms import EACH_ISA


def product(isa, matrix, x):
    panels, program = linear.pack(matrix, isa, Arena(), exact=False), Program(Team(2))
    tokens, bands = program.count(), program.count()
    tokens.set(len(x))
    bands.set(-(-len(x) // linear.BAND))
    quantised, out = np.zeros(linear.quantised_shape(len(x), panels), np.int8), np.zeros((len(x), 64), np.float32)
    kind, blocks = (isa.name, panels.bits, panels.block), panels.depth // panels.block
    program.add(linear.quantise(*kind), tokens, 1, x, x.shape[1], blocks, quantised)
    weights = (panels.values, panels.scales, len(panels.values), panels.depth, matrix.groups)
    program.add(
        linear.integer_linear(*kind, matrix.zeros is not None),
        bands,
        len(panels.values),
        tokens,
        quantised,
        *weights,
        out,
        64,
        0,
    )
    program.run()
    return out[:, : matrix.rows]


@pytest.mark.parametrize("name", EACH_ISA)
@pytest.mark.parametrize(("bits", "group"), [(4, 128), (4, 32), (8, 256)])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_products_are_exact_even_at_the_extremes(name, bits, group, asymmetric):
    isa = ISAS[name]
    random, lowest = np.random.default_rng(0), -(2 ** (bits - 1))
    weights = random.integers(lowest, -lowest, (37, 256), np.int8)
    weights[0], weights[1] = lowest, -lowest - 1
    scales = random.choice([-1, 0.5, 1], (37, 256 // group)).astype(np.float16)
    zeros = random.integers(0, 2**bits, scales.shape)

    def stored(kind, values):
        return Tensor("", f"{kind}{bits}", values.shape, pack_nibbles(values) if bits == 4 else values)

    matrix = Matrix(stored("i", weights), Tensor("", "f16", scales.shape, scales))
    if asymmetric:
        unsigned = (weights.astype(int) - lowest).astype(np.uint8)
        matrix = Matrix(stored("u", unsigned), matrix.scales, stored("u", zeros.astype(np.uint8)))
        weights = unsigned - np.repeat(zeros, group, axis=1)
    # Whole numbers with 127 in every block survive quantisation unchanged.
    x = random.integers(-127, 128, (75, 256)).astype(np.float32)
    x[:, ::32], x[0], x[1], x[2] = 127, 127, -127, 0
    for count in (*range(1, 10), 75):
        expected = x[:count].astype(np.float64) @ (weights * np.repeat(scales, group, axis=1).astype(float)).T
        np.testing.assert_allclose(product(isa, matrix, x[:count]), expected, rtol=1e-6, atol=0.5)


@pytest.mark.parametrize(
    ("cpu", "isa", "register"), [("icelake-server", "avx512_vnni", "zmm"), ("alderlake", "avx_vnni", "ymm")]
)
def test_the_vnni_forms_compile_to_the_instruction(tmp_path, cpu, isa, register):
    script = (
        "from ovserve.graphs.kernels import isa, linear\n"
        "print(isa.best_isa().name, linear.integer_linear(isa.best_isa().name, 4, 64, False)._library.get_asm_str())"
    )
    features = ",".join(f"+{feature}" for feature in ISAS[isa].features)
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "XDG_CACHE_HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | target, text=True)
    products = [line for line in output.splitlines() if "vpdpbusd" in line]
    assert output.split()[0] == isa
    assert products
    assert all(register in line for line in products)
