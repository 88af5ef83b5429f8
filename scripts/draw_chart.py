"""Draws docs/speed.svg from the first table in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
_ROW = re.compile(r"^\| (.+?) \| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|.*\| ([\d.]+)x \|$", re.MULTILINE)
_WORKLOADS = {"stream": "one stream", "prompt": "prefill", "clients": "16 clients"}
_LEFT, _UNIT, _PITCH, _OURS, _THEIRS = 250, 110, 34, "#0068b5", "#a8b0b8"


def draw(page: str) -> str:
    """Each row is scaled to its own peer."""
    rows = _ROW.findall(page)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="20">Tokens a second: <tspan fill="{_OURS}" font-weight="bold">ovserve</tspan>'
        ' and <tspan fill="#666">llama.cpp</tspan></text>',
    ]
    for index, (model, workload, ours, theirs, lead) in enumerate(rows):
        top = 36 + index * _PITCH + index // len(_WORKLOADS) * 12
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 17}" text-anchor="end">{model}, {_WORKLOADS[workload]}</text>')
        bars = (top, float(lead) * _UNIT, _OURS, f"{ours} ({lead}x)"), (top + 14, _UNIT, _THEIRS, theirs)
        for y, width, colour, label in bars:
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 5:.0f}" y="{y + 11}" font-size="11">{label}</text>')
    size = f'width="680" height="{top + _PITCH + 4}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "performance.md").read_text(encoding="utf-8")), encoding="utf-8")
