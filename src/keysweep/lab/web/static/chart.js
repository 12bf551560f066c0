// Line charts over time. They are drawn at their real size, so text stays legible at any width.

import { hasChanged, set, svg } from "./dom.js";
import { count, duration } from "./units.js";

const MARGIN = { left: 58, right: 12, top: 34, bottom: 40 };

export function roundTicks(most, wanted) {
  const power = 10 ** Math.floor(Math.log10(most / wanted));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * wanted >= most);
  const length = Math.ceil(most / step - 1e-9) + 1;
  return Array.from({ length }, (_, at) => Number((at * step).toPrecision(6)));
}

export function waitAxis(longest) {
  const ticks = [1e-4, 1e-3, 1e-2, 1e-1, 1, 10].slice(0, longest > 1 ? 6 : 5);
  const share = (wait) => Math.log10(Math.max(wait, 3e-5) / 3e-5) / Math.log10(ticks.at(-1) / 3e-5);
  return { ticks, share: (wait) => Math.min(1, share(wait)), label: duration };
}

export function countAxis(most) {
  const ticks = roundTicks(most, 2);
  return { ticks, share: (value) => value / ticks.at(-1), label: count };
}

// Each of `lines` has a tone and points of [seconds, value]; a `name` is written at its peak.
export function drawChart(picture, { title, height, axis, seconds, lines, empty }) {
  const width = picture.clientWidth;
  if (!hasChanged(picture, width, seconds, lines, empty)) return;
  const times = roundTicks(seconds, width < 500 ? 4 : 8);
  const [right, floor] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (time) => MARGIN.left + ((right - MARGIN.left) * time) / times.at(-1);
  const y = (value) => floor - (floor - MARGIN.top) * axis.share(value);
  const rule = (at) => svg("line", { class: "rule", x1: x(0), x2: right, y1: at, y2: at });
  const text = (kind, x, y, words) => svg("text", { class: kind, x, y }, words);
  const shown = lines.filter((line) => line.points.length);
  const middle = (x(0) + right) / 2;

  function curve({ tone, points, isLive }) {
    const path = points.map(([time, value]) => `${x(time)},${y(value)}`).join(" ");
    const [start, [end, last]] = [points[0][0], points.at(-1)];
    return svg(
      "g",
      { class: tone },
      svg("polygon", { class: "area", points: `${x(start)},${floor} ${path} ${x(end)},${floor}` }),
      svg("polyline", { class: "curve", points: path }),
      svg("circle", { class: "dot", cx: x(end), cy: y(last), r: isLive ? 5 : 0 }),
    );
  }

  const taken = [];
  function label({ tone, name, points }) {
    // A curve that long outlasts the others is named where it runs alone.
    const ends = shown.filter((line) => line.points !== points).map((line) => line.points.at(-1)[0]);
    const alone = points.filter(([time]) => time > Math.max(...ends));
    const stretch = alone.length > points.length / 2 ? alone : points;
    const [time, value] = stretch.reduce((a, b) => (b[1] > a[1] ? b : a));
    const [left, isLate] = [x(time), x(time) > middle];
    let top = y(value) - 6;
    while (taken.some(([a, b]) => Math.abs(a - left) < 150 && Math.abs(b - top) < 15)) top -= 8;
    taken.push([left, top]);
    return text(`value ${tone} ${isLate ? "end" : ""}`, left + (isLate ? -6 : 6), top, name);
  }

  set(picture, { height, role: "img", "aria-label": title }).replaceChildren(
    text("title", 0, 14, title),
    rule(floor),
    ...axis.ticks.flatMap((tick) => [rule(y(tick)), text("end", x(0) - 8, y(tick) + 4, axis.label(tick))]),
    ...times.map((time) => text("middle", x(time), floor + 17, `${time}`)),
    text("middle", middle, height - 4, "seconds since the start"),
    ...shown.map(curve),
    ...shown.filter((line) => line.name).map(label),
    text("middle", middle, (MARGIN.top + floor) / 2 - 4, shown.length ? "" : empty),
  );
}
