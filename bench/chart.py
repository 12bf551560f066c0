"""Speed against another client's p99, as an SVG that follows the reader's colour scheme."""

import math
from collections.abc import Mapping
from xml.sax.saxutils import escape

from bench.harness import Measurement

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 400, 70, 740, 56, 350
_DECADES = ("0.1 ms", "1 ms", "10 ms", "100 ms", "1 s", "10 s")
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #57606a }
rect { fill: #fff } line { stroke: #d8dee4 } circle { fill: #bc4c00 }
.name { fill: #1f2328 } .ours { fill: #1a7f37; font-weight: 600 } .idle { stroke: #57606a }
@media (prefers-color-scheme: dark) {
  rect { fill: #0d1117 } text { fill: #9198a1 } line { stroke: #30363d } circle { fill: #f0883e }
  .name { fill: #f0f6fc } .ours { fill: #3fb950 } .idle { stroke: #9198a1 }
}"""


def chart(title: str, deleted: int, figures: Mapping[str, Measurement]) -> str:
    step = 50_000
    fastest = step * math.ceil(1.05 * deleted / min(f.seconds for f in figures.values()) / step)

    def x(per_second: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * per_second / fastest)

    def y(wait_ms: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log10(wait_ms * 10) / (len(_DECADES) - 1))

    def text(at_x: int, at_y: int, words: str, anchor: str = "start", kind: str = "") -> str:
        place = f'x="{at_x}" y="{at_y}" text-anchor="{anchor}" class="{kind}"'
        return f"<text {place}>{escape(words)}</text>"

    def rule(at_y: int, more: str = "") -> str:
        return f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{at_y}" y2="{at_y}" {more}/>'

    parts = [text(12, 22, title, kind="name"), text(12, 42, "another client's p99")]
    for power, label in enumerate(_DECADES, -1):
        parts += rule(y(10.0**power)), text(_LEFT - 8, y(10.0**power) + 4, label, "end")
    for speed in range(0, fastest + 1, step):
        parts.append(text(x(speed), _BOTTOM + 20, f"{speed // 1000}k", "middle"))
    parts.append(text((_LEFT + _RIGHT) // 2, _BOTTOM + 40, "keys deleted a second", "middle"))
    idle = y(max(0.1, min(f.idle_p99_ms for f in figures.values())))
    parts += rule(idle, 'class="idle" stroke-dasharray="4"'), text(_LEFT + 6, idle - 5, "idle")
    for name, f in figures.items():
        kind = "ours" if name.startswith("keysweep") else ""
        at_x, at_y = x(deleted / f.seconds), y(f.p99_ms)
        parts.append(f'<circle cx="{at_x}" cy="{at_y}" r="6" class="{kind}"/>')
        anchor = "end" if at_x > _RIGHT - 90 else "middle"
        is_below = name == "keysweep"  # the --max-load 100 point is close by
        parts.append(text(at_x, at_y + (22 if is_below else -12), name, anchor, kind or "name"))
    size = f'width="{_WIDTH}" height="{_HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {_HEIGHT}">'
    return "\n".join([head, f"<style>{_STYLE}</style>", f"<rect {size}/>", *parts, "</svg>\n"])
