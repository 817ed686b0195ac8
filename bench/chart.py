"""`python -m bench.chart` draws docs/performance.svg from the table in docs/performance.md."""

import math
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROWS = ("`true`", "Wake from frozen", "New key from a warm pool", "Resume", "New key")
COLOURS = {"gvisor": "#1f77b4", "qemu, emulated": "#c8641e"}
LEFT, DECADE, ROW = 190, 210, 44


def medians():
    table = [line.strip("| ").split(" | ") for line in (DOCS / "performance.md").read_text().splitlines()]
    cells = {row[0]: row[2:] for row in table}
    return {name: [float(cell.partition(",")[0]) for cell in cells[name]] for name in ROWS}


def _x(milliseconds):
    return round(LEFT + DECADE * math.log10(milliseconds / 10))


def _text(x, y, words, anchor="start", colour="#222"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def draw():
    bottom = 56 + ROW * len(ROWS)
    parts = [
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(12, 24, "Median time to a command's answer, through MCP"),
    ]
    parts += [
        _text(430 + 80 * number, 24, f"● {name}", colour=COLOURS[name]) for number, name in enumerate(COLOURS)
    ]
    for tick in (10, 30, 100, 300, 1000):
        parts.append(f'<path d="M{_x(tick)} 44V{bottom}" stroke="#ddd"/>')
        parts.append(_text(_x(tick), bottom + 16, f"{tick:,} ms", "middle", "#666"))
    for number, (name, values) in enumerate(medians().items()):
        top = 62 + ROW * number
        parts.append(_text(LEFT - 12, top + 12, name.replace("`true`", "Awake"), "end"))
        for y, value, colour in zip((top, top + 16), values, COLOURS.values(), strict=True):
            parts.append(f'<circle cx="{_x(value)}" cy="{y}" r="5" fill="{colour}"/>')
            parts.append(_text(_x(value) + 10, y + 4, f"{value:,.0f}", colour=colour))
    size = f'width="660" height="{bottom + 28}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw())
