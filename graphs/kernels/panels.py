"""Makes one panel from consecutive rows of a stored matrix, as `linear.pack` does for a whole matrix."""

from ovserve.graphs.kernels.emitter import F16, F32, I8, I16, I32, Emitter, Value, emitted, vector
from ovserve.graphs.kernels.isa import ISAS

_FOUR_WORDS = vector(I32, 4)
# Within each half of a register: the lower or upper two words of both inputs, singly and then in pairs.
_SINGLES = ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15))
_PAIRS = ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15))


@emitted()
def transpose_words(e: Emitter, isa_name: str, flips: int, rows: Value, row_bytes: Value, out: Value) -> None:
    """[panel, words] becomes [words, panel], four words of eight rows at a time, with the bits `flips` inverted.

    The first half of the panel that follows is prefetched.
    """
    width = ISAS[isa_name].panel
    for first in range(0, width, 8):
        with e.loop(row_bytes / 16) as step:
            e.prefetch(rows + row_bytes * (width + first // 2) + step * 64)
            loaded = [(rows + row_bytes * (first + row) + step * 16).load(_FOUR_WORDS) for row in range(8)]
            a, b, c, d = (loaded[row].pick(range(8), loaded[row + 4]) for row in range(4))
            columns = [a.pick(singles, b).pick(pairs, c.pick(singles, d)) for singles in _SINGLES for pairs in _PAIRS]
            for word, column in enumerate(columns):
                (out + ((step * 4 + word) * width + first) * 4).store(column ^ flips)


@emitted()
def transpose_scales(
    e: Emitter,
    isa_name: str,
    bits: int,
    asymmetric: bool,
    scales: Value,
    zeros: Value,
    first_row: Value,
    groups: Value,
    out: Value,
) -> None:
    """[panel, groups] becomes [groups, panel], with a row of shifts after each row of scales if asymmetric."""
    width = ISAS[isa_name].panel
    for part, size in ((scales, 16), (zeros, bits))[: 1 + asymmetric]:
        with e.loop(groups * (width * size) / 512 + 1) as line:
            e.prefetch(part + (first_row + width) * groups * size / 8 + line * 64)
    with e.loop(groups) as group:
        target = out + group * (2 * width * (1 + asymmetric))
        for row in range(width):
            index = (first_row + row) * groups + group
            (target + 2 * row).store((scales + index * 2).load(I16))
            if asymmetric:
                byte = (zeros + index * bits / 8).load(I8)
                zero = byte >> (index * 4 & 4).convert("trunc", I8) & 15 if bits == 4 else byte
                (target + 2 * (width + row)).store(zero.convert("zext", I16))
        if asymmetric:
            points = (target + 2 * width).load(vector(I16, width)).convert("sitofp", F32)
            (target + 2 * width).store((points * -1.0 + 2.0 ** (bits - 1)).convert("fptrunc", F16))


@emitted()
def decompress_panel(
    e: Emitter,
    isa_name: str,
    bits: int,
    asymmetric: bool,
    words: Value,
    scales: Value,
    groups: Value,
    group_size: Value,
    out: Value,
) -> None:
    """A transposed panel becomes float32 [depth, panel]."""
    width, per_word = ISAS[isa_name].panel, 32 // bits

    def row_of_scales(index: Value) -> Value:
        return (scales + index * (2 * width)).load(vector(F16, width)).convert("fpext", F32)

    with e.loop(groups) as group, e.loop(group_size / per_word) as within:
        index = group * (group_size / per_word) + within
        word = (words + index * (4 * width)).load(vector(I32, width))
        for position in range(per_word):
            field = word >> bits * position & (1 << bits) - 1
            if bits == 16:
                weights = field.convert("trunc", I16).view(vector(F16, width)).convert("fpext", F32)
            else:
                half = 1 << bits - 1
                centred = ((field if asymmetric else field ^ half) - half).convert("sitofp", F32)
                shifted = centred + row_of_scales(group * 2 + 1) if asymmetric else centred
                weights = shifted * row_of_scales(group * (1 + asymmetric))
            (out + (index * per_word + position) * (4 * width)).store(weights)
