"""The register tiles of the matrix products: a few rows of activations against one panel of weights."""

from ovserve.graphs.kernels.emitter import F16, F32, I8, I16, I32, Emitter, Value, emitted, vector
from ovserve.graphs.kernels.isa import ISAS, Isa

# A quantised block of activations is its int8 values, then a float32 scale, an int32 offset and their float32 sum.
BLOCK_TRAILER = 12
PREFETCH_BYTES = 2048
_CACHE_LINE = 64


@emitted()
def float_product(
    e: Emitter,
    isa_name: str,
    size: int,
    rows: Value,
    depth: Value,
    x: Value,
    x_stride: Value,
    panel: Value,
    panel_stride: Value,
    out: Value,
    out_stride: Value,
    accumulate: Value,
) -> None:
    """out[rows, panel] = x[rows, depth] @ panel[depth, panel], whose floats are `size` bytes each.

    Strides count elements.
    """
    isa = ISAS[isa_name]

    def tile(first: Value, height: int) -> None:
        sums = [e.variable(e.constant(vector(F32, isa.panel), 0.0)) for _ in range(height)]
        with e.loop(depth) as k:
            address = panel + k * panel_stride * size
            e.prefetch(address + PREFETCH_BYTES)
            weights = address.load(vector(F16 if size == 2 else F32, isa.panel)).convert("fpext", F32)
            for row, total in enumerate(sums):
                total.value += weights * (x + ((first + row) * x_stride + k) * 4).load(F32).splat(isa.panel)
        for row, total in enumerate(sums):
            _write(e, out + (first + row) * out_stride * 4, total.value, accumulate)

    e.cover_rows(rows, isa.float_rows, tile)


@emitted()
def quantise_block(e: Emitter, isa_name: str, bits: int, block: int, x: Value, out: Value) -> None:
    """Round `block` floats to int8, in the order and with the offset that `integer_product` wants."""
    if not block:  # a kernel that is specialised not to quantise
        return
    isa = ISAS[isa_name]
    values = x.load(vector(F32, block))
    peak = e.call("llvm.vector.reduce.fmax.{}", F32, e.call("llvm.fabs.{}", values.type, values), fast=True)
    scale = peak * (1 / 127) + 1e-30
    scaled = values * (e.constant(F32, 1.0) / scale).splat(block)
    rounded = e.call("llvm.rint.{}", values.type, scaled).convert("fptosi", I32)
    # A word of 4-bit weights has the even columns in its low nibbles and the odd ones in its high nibbles.
    order = [word + k for word in range(0, block, 8) for k in (0, 2, 4, 6, 1, 3, 5, 7)] if bits == 4 else range(block)
    out.store(rounded.convert("trunc", I8).pick(order))
    (out + block).store(scale)
    (out + block + 8).store(e.call("llvm.vector.reduce.add.{}", I32, rounded).convert("sitofp", F32))

    # Weights are stored with a bias that makes them unsigned. Sums start from the offset that cancels it.
    def offset(positions: tuple[int, ...]) -> Value:
        chosen = rounded.pick(sorted(column for i, column in enumerate(order) if i % 4 in positions))
        return e.call("llvm.vector.reduce.add.{}", I32, chosen) * -weight_bias(isa, bits)

    if _sums_are_narrow(isa, bits):
        (out + block + 4).store(offset((0, 1)).convert("trunc", I16))
        (out + block + 6).store(offset((2, 3)).convert("trunc", I16))
    else:
        (out + block + 4).store(offset((0, 1, 2, 3)))


@emitted()
def integer_product(
    e: Emitter,
    isa_name: str,
    bits: int,
    block: int,
    asymmetric: bool,
    rows: Value,
    groups: Value,
    blocks_per_group: Value,
    x: Value,
    x_rows: Value,
    panel: Value,
    ahead: Value,
    sparseness: int,
    scales: Value,
    out: Value,
    out_stride: Value,
    accumulate: Value,
) -> None:
    """The product of quantised activations [blocks, x_rows, block + trailer] and one panel of weights.

    The panel is [words, columns] of 32-bit words, each with 4 or 8 consecutive weights of one column.
    Scales are float16 [groups, columns]. With zero points, each row of them is followed by one of shifts:
    half the range, less the zero point. The panel's bytes over `sparseness` are prefetched from `ahead`.
    """
    isa = ISAS[isa_name]
    words, word_bytes = block * bits // 32, isa.panel * 4
    register = vector(I8, isa.lanes * 4)
    block_bytes = block + BLOCK_TRAILER

    def columns(address: Value) -> Value:
        return address.load(vector(F16, isa.lanes)).convert("fpext", F32)

    def broadcast(address: Value) -> Value:
        return address.load(F32).splat(isa.lanes)

    def block_sums(start: Value, inputs: list[Value]) -> list[list[Value]]:
        sums = [[e.variable((row + block + 4).load(I32).splat(isa.lanes)) for _ in range(2)] for row in inputs]
        with e.loop(e.constant(rows.type, words)) as word:
            offset = start + word * word_bytes
            for line in range(0, word_bytes, _CACHE_LINE * sparseness):
                e.prefetch(ahead + (offset + line) / sparseness)
            packed = [(panel + offset + half * register.count).load(register) for half in range(2)]
            for nibble in range(8 // bits):
                unpacked = [_nibbles(value, nibble) if bits == 4 else value for value in packed]
                for row, pair in zip(inputs, sums, strict=True):
                    four = (row + word * (32 // bits) + 4 * nibble).load(I32).splat(isa.lanes).view(register)
                    for total, weight in zip(pair, unpacked, strict=True):
                        total.value = _dot(e, isa, bits, total.value, weight, four)
        return [[_widen(e, total.value) if _sums_are_narrow(isa, bits) else total.value for total in p] for p in sums]

    def tile(first: Value, height: int) -> None:
        zero = e.constant(vector(F32, isa.lanes), 0.0)
        totals = [[e.variable(zero) for _ in range(2)] for _ in range(height)]
        with e.loop(groups) as group, e.loop(blocks_per_group) as within:
            index = group * blocks_per_group + within
            inputs = [x + (index * x_rows + first + row) * block_bytes for row in range(height)]
            sums = block_sums(index * (words * word_bytes), inputs)
            for half in range(2):
                address = scales + (group * (2 + 2 * asymmetric) + half) * (isa.lanes * 2)
                for row in range(height):
                    product = sums[row][half].convert("sitofp", F32)
                    if asymmetric:
                        product += columns(address + 2 * isa.panel) * broadcast(inputs[row] + block + 8)
                    totals[row][half].value += product * (columns(address) * broadcast(inputs[row] + block))
        for row in range(height):
            for half in range(2):
                address = out + ((first + row) * out_stride + half * isa.lanes) * 4
                _write(e, address, totals[row][half].value, accumulate)

    e.cover_rows(rows, isa.integer_rows, tile)


def weight_bias(isa: Isa, bits: int) -> int:
    """What is added to a packed weight. Without VNNI, 8-bit weights stay signed."""
    return 1 << (bits - 1) if isa.vnni or bits == 4 else 0


def _sums_are_narrow(isa: Isa, bits: int) -> bool:
    """Without VNNI, a 4-bit block is summed in 16 bits, which halves the multiplies.

    The sums may wrap on the way. With the offset, a block of 64 ends within 32 * 8 * 127 < 2**15.
    """
    return bits == 4 and not isa.vnni


def _nibbles(packed: Value, nibble: int) -> Value:
    halves = packed.view(vector(I16, packed.type.count // 2))
    return (halves >> 4 * nibble & 0x0F0F).view(packed.type)


def _dot(e: Emitter, isa: Isa, bits: int, total: Value, weights: Value, x: Value) -> Value:
    """Add four products to each 32-bit lane of `total`."""
    if isa.vnni and isa.native:
        return e.call(f"llvm.x86.avx512.vpdpbusd.{isa.lanes * 32}", total.type, total, weights, x)
    if isa.vnni:
        # The instruction spelled out, so that every form can be tested on any CPU.
        products = weights.convert("zext", I32) * x.convert("sext", I32)
        return sum((products.pick(range(k, 4 * isa.lanes, 4)) for k in range(4)), total)
    pairs = vector(I16, 2 * isa.lanes)
    if bits == 4:
        return (total.view(pairs) + e.call("llvm.x86.avx2.pmadd.ub.sw", pairs, weights, x)).view(total.type)
    # Moving the sign to the activations keeps a pair of products from saturating.
    magnitudes, signed = (e.call("llvm.x86.avx2.psign.b", x.type, value, weights) for value in (weights, x))
    return total + _widen(e, e.call("llvm.x86.avx2.pmadd.ub.sw", pairs, magnitudes, signed))


def _widen(e: Emitter, pairs: Value) -> Value:
    """Add the two 16-bit halves of each 32-bit lane."""
    narrow = vector(I16, 16)
    return e.call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), pairs.view(narrow), e.constant(narrow, 1))


def _write(e: Emitter, address: Value, value: Value, accumulate: Value) -> None:
    result = e.variable(value)
    with e.when(accumulate, "!=", 0):
        result.value += address.load(value.type)
    address.store(result.value)
