"""The manual's charts, as SVGs that follow the reader's colour scheme."""

import math
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

from bench.harness import Measurement

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 400, 70, 740, 56, 350
_DECADES = ("0.1 ms", "1 ms", "10 ms", "100 ms", "1 s", "10 s")
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #57606a }
rect { fill: #fff } line { stroke: #d8dee4 } circle { fill: #bc4c00 }
.name { fill: #1f2328 } .ours { fill: #1a7f37; font-weight: 600 } .idle { stroke: #57606a }
polyline { fill: none; stroke: #bc4c00; stroke-width: 2 }
polyline.ours { fill: none; stroke: #1a7f37 }
@media (prefers-color-scheme: dark) {
  rect { fill: #0d1117 } text { fill: #9198a1 } line { stroke: #30363d } circle { fill: #f0883e }
  .name { fill: #f0f6fc } .ours { fill: #3fb950 } .idle { stroke: #9198a1 }
  polyline { stroke: #f0883e } polyline.ours { stroke: #3fb950 }
}"""


def _text(x: int, y: int, words: str, anchor: str = "start", kind: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" class="{kind}">{escape(words)}</text>'


def _rule(y: int, more: str = "") -> str:
    return f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}" {more}/>'


def _svg(parts: list[str]) -> str:
    size = f'width="{_WIDTH}" height="{_HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {_HEIGHT}">'
    return "\n".join([head, f"<style>{_STYLE}</style>", f"<rect {size}/>", *parts, "</svg>\n"])


def speed_chart(title: str, deleted: int, figures: Mapping[str, Measurement]) -> str:
    step = 50_000
    fastest = step * math.ceil(1.05 * deleted / min(f.seconds for f in figures.values()) / step)

    def x(per_second: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * per_second / fastest)

    def y(wait_ms: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log10(wait_ms * 10) / (len(_DECADES) - 1))

    parts = [_text(12, 22, title, kind="name"), _text(12, 42, "another client's p99")]
    for power, label in enumerate(_DECADES, -1):
        parts += _rule(y(10.0**power)), _text(_LEFT - 8, y(10.0**power) + 4, label, "end")
    for speed in range(0, fastest + 1, step):
        parts.append(_text(x(speed), _BOTTOM + 20, f"{speed // 1000}k", "middle"))
    parts.append(_text((_LEFT + _RIGHT) // 2, _BOTTOM + 40, "keys deleted a second", "middle"))
    idle = y(max(0.1, min(f.idle_p99_ms for f in figures.values())))
    parts += _rule(idle, 'class="idle" stroke-dasharray="4"'), _text(_LEFT + 6, idle - 5, "idle")
    for name, f in figures.items():
        kind = "ours" if name.startswith("keysweep") else ""
        at_x, at_y = x(deleted / f.seconds), y(f.p99_ms)
        parts.append(f'<circle cx="{at_x}" cy="{at_y}" r="6" class="{kind}"/>')
        anchor = "end" if at_x > _RIGHT - 90 else "middle"
        is_below = name == "keysweep"  # the --max-load 100 point is close by
        parts.append(_text(at_x, at_y + (22 if is_below else -12), name, anchor, kind or "name"))
    return _svg(parts)


def distance_chart(
    title: str, round_trips_ms: Sequence[int], figures: Mapping[str, Sequence[Measurement]]
) -> str:
    ticks = {3: "3 s", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 21_600: "6 h"}
    step = (_RIGHT - _LEFT - 160) // (len(round_trips_ms) - 1)
    xs = [_LEFT + 40 + step * at for at in range(len(round_trips_ms))]

    def y(seconds: float) -> int:
        height = math.log(seconds / min(ticks)) / math.log(max(ticks) / min(ticks))
        return round(_BOTTOM - (_BOTTOM - _TOP) * height)

    parts = [_text(12, 22, title, kind="name"), _text(12, 42, "on a logarithmic scale")]
    for seconds, label in ticks.items():
        parts += _rule(y(seconds)), _text(_LEFT - 8, y(seconds) + 4, label, "end")
    for x, ms in zip(xs, round_trips_ms, strict=True):
        parts.append(_text(x, _BOTTOM + 24, f"{ms} ms" if ms else "loopback", "middle"))
    for name, row in figures.items():
        kind = "ours" if name == "keysweep" else ""
        points = [(x, y(each.seconds), each.seconds) for x, each in zip(xs, row, strict=True)]
        line = " ".join(f"{x},{at_y}" for x, at_y, _ in points)
        parts.append(f'<polyline points="{line}" class="{kind}"/>')
        for x, at_y, took_s in points:
            label = f"{took_s:.0f} s" if took_s < 120 else f"{took_s / 60:.0f} min"
            parts.append(f'<circle cx="{x}" cy="{at_y}" r="4" class="{kind}"/>')
            parts.append(_text(x, at_y + (18 if kind else -9), label, "middle", kind or "name"))
        parts.append(_text(xs[-1] + 14, points[-1][1] + 4, name, kind=kind or "name"))
    return _svg(parts)
