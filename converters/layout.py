"""Where the decoder's weights lie in a checkpoint's tensors, when that differs from their own names."""

from ovserve.graphs.architecture import Architecture

GATED_HALVES = ("q_proj", "output_gate")


def is_routed(name: str) -> bool:
    return ".experts." in name


def gated_rows(model: Architecture, half: str) -> list[range]:
    """In a gated `q_proj`, each head has its query rows and then its gate rows."""
    size, heads = model.attention.size, model.attention.heads
    starts = range(GATED_HALVES.index(half) * size, 2 * heads * size, 2 * size)
    return [range(start, start + size) for start in starts]
