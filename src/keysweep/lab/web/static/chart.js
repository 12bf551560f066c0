// Line charts over time. They are drawn at their real size, so text stays legible at any width.

import { hasChanged, set, svg } from "./dom.js";
import { count, duration } from "./units.js";

const MARGIN = { left: 58, right: 12, top: 34, bottom: 40 };
const NARROW = 500; // below this width, a label has room only for its value
const LABEL = { gap: 9, height: 18, pitch: 22, padding: 4 };

export function roundTicks(most, wanted) {
  const power = 10 ** Math.floor(Math.log10(most / wanted));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * wanted >= most);
  const length = Math.ceil(most / step - 1e-9) + 1;
  return Array.from({ length }, (_, at) => Number((at * step).toPrecision(6)));
}

export function waitAxis(longest) {
  const ticks = [1e-4, 1e-3, 1e-2, 1e-1, 1, 10, 100].filter((tick) => tick <= 0.1 || tick < 10 * longest);
  const share = (wait) => Math.log10(Math.max(wait, 3e-5) / 3e-5) / Math.log10(ticks.at(-1) / 3e-5);
  return { ticks, share: (wait) => Math.min(1, share(wait)), label: duration };
}

export function countAxis(most) {
  const ticks = roundTicks(most, 3);
  return { ticks, share: (value) => value / ticks.at(-1), label: count };
}

// Each of `lines` has a tone and points of [seconds, value]; its `peak`, if any, gets a label.
// Its `context`, if any, is a longer line of which the points are a part, and is drawn dotted.
export function drawChart(picture, { title, height, axis, seconds, lines, empty }) {
  const width = picture.clientWidth;
  if (!hasChanged(picture, width, seconds, lines, empty)) return;
  const times = roundTicks(seconds, width < NARROW ? 4 : 8);
  const [right, floor] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (time) => MARGIN.left + ((right - MARGIN.left) * time) / times.at(-1);
  const y = (value) => floor - (floor - MARGIN.top) * axis.share(value);
  const rule = (at) => svg("line", { class: "rule", x1: x(0), x2: right, y1: at, y2: at });
  const text = (kind, x, y, words) => svg("text", { class: kind, x, y }, words);
  const shown = lines.filter((line) => line.points.length);
  const pathOf = (points) => points.map(([time, value]) => `${x(time)},${y(value)}`).join(" ");
  const dotted = lines.filter((line) => line.context?.length);
  const middle = (x(0) + right) / 2;

  function curve({ tone, points, isLive }) {
    const path = pathOf(points);
    const [start, [end, last]] = [points[0][0], points.at(-1)];
    return svg(
      "g",
      { class: tone },
      svg("polygon", { class: "area", points: `${x(start)},${floor} ${path} ${x(end)},${floor}` }),
      svg("polyline", { class: "curve", points: path }),
      svg("circle", { class: "dot", cx: x(end), cy: y(last), r: isLive ? 5 : 0 }),
    );
  }

  function label({ tone, peak: { name, time, value } }) {
    const words = width < NARROW ? axis.label(value) : `${name}: ${axis.label(value)}`;
    return svg(
      "g",
      { class: `peak ${tone}` },
      svg("circle", { class: "dot", cx: x(time), cy: y(value), r: 4 }),
      svg("rect", { height: LABEL.height, rx: 4 }),
      text("value level", x(time), y(value), words),
    );
  }

  const peaked = shown.filter((line) => line.peak);
  const labels = peaked.map(label);
  const leaders = peaked.map(({ tone, peak: { time, value } }) =>
    svg("line", { class: `leader ${tone}`, x1: x(time), y1: y(value) }),
  );
  set(picture, { height, role: "img", "aria-label": title }).replaceChildren(
    text("title", 0, 14, title),
    rule(floor),
    ...axis.ticks.flatMap((tick) => [rule(y(tick)), text("end level", x(0) - 8, y(tick), axis.label(tick))]),
    ...times.map((time) => text("middle", x(time), floor + 17, `${time}`)),
    text("middle", middle, height - 4, "seconds since the start"),
    ...dotted.map(({ tone, context }) => svg("polyline", { class: `context ${tone}`, points: pathOf(context) })),
    ...shown.map(curve),
    ...leaders, // under every label, since one may have to pass another's
    ...labels,
    text("middle", middle, (MARGIN.top + floor) / 2 - 4, shown.length || dotted.length ? "" : empty),
  );
  placeLabels(labels, leaders, x(0), right, floor);
}

// A label's height is its value. So it gives way to other labels and dots sideways, and goes up or
// down only if there is no room beside them.
function placeLabels(labels, leaders, left, right, floor) {
  const taken = labels.map(({ children: [dot] }) => {
    const [x, y] = [dot.cx.baseVal.value, dot.cy.baseVal.value];
    return { from: x, to: x, y };
  });
  labels.forEach(({ children: [, plate, text] }, at) => {
    const { from: x, y: level } = taken[at];
    const length = text.getComputedTextLength() + 2 * LABEL.padding;
    const distance = (from) => (from > x ? from - x : x - from - length + 1); // the right side wins a tie
    function placesAt(y) {
      const near = taken.filter((other) => Math.abs(other.y - y) < LABEL.pitch - 1);
      const isFree = (from) =>
        from >= left && from + length <= right && near.every((other) => from > other.to || from + length < other.from);
      const places = [taken[at], ...near].flatMap((other) => [other.to + LABEL.gap, other.from - LABEL.gap - length]);
      return places.filter(isFree).sort((a, b) => distance(a) - distance(b)).map((from) => [from, y]);
    }
    const rows = [...taken.keys()].flatMap((step) => [level - step * LABEL.pitch, level + step * LABEL.pitch]);
    const [from, y] = rows.filter((y) => y >= MARGIN.top && y <= floor).flatMap(placesAt)[0] ?? [left, level];
    set(plate, { x: from, y: y - LABEL.height / 2, width: length });
    set(text, { x: from + LABEL.padding, y });
    set(leaders[at], { x2: from > x ? from : from + length, y2: y });
    taken.push({ from, to: from + length, y });
  });
}
