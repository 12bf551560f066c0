const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"], [1, "s"]]
    .find(([size]) => seconds >= size && (seconds % size === 0 || seconds > 10 * size)) ?? [1, "s"];
  return `${Math.round(seconds / size)}${unit}`;
}

function roughly(seconds) {
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => seconds >= 2 * size) ?? [1, "second"];
  return plural(Math.floor(seconds / size), unit);
}

// Each bar is { keys, title, kind }. Each tick is [place from 0 to 1, text].
function drawBars(id, bars, ticks, unit, keysPerMeasured) {
  const [width, height, left, top, bottom] = [byId(id).clientWidth, 210, 42, 24, 186];
  const most = Math.max(2, ...bars.map((bar) => bar.keys));
  const power = 10 ** Math.floor(Math.log10(most));
  const ceiling = power * [1, 2, 4, 6, 10].find((step) => step * power >= most);
  const [span, each] = [width - left - 16, (width - left - 16) / bars.length];
  const y = (keys) => bottom - ((bottom - top) * keys) / ceiling;
  const parts = [svgElement("text", { x: 0, y: 11 }, unit)];
  for (const keys of [0, ceiling / 2, ceiling]) {
    parts.push(svgElement("line", { x1: left, x2: left + span, y1: y(keys), y2: y(keys) }));
    parts.push(svgElement("text", { x: left - 6, y: y(keys) + 4, "text-anchor": "end" }, compact(keys)));
  }
  bars.forEach(({ keys, title, kind = "" }, at) => {
    const tall = keys && Math.max(1, bottom - y(keys));
    const error = Math.ceil(2 * Math.sqrt(keys * (keysPerMeasured - 1)));
    const text = `${title}: ${error ? `~${whole(keys)} ±${whole(error)}` : whole(keys)} ${keys === 1 ? "key" : "keys"}`;
    const place = { x: left + each * (at + 0.1), width: each * 0.8, y: bottom - tall, height: tall };
    parts.push(svgElement("rect", { ...place, class: kind }, svgElement("title", {}, text)));
  });
  for (const [place, text] of ticks) {
    parts.push(svgElement("text", { x: left + span * place, y: bottom + 16, "text-anchor": place > 0.96 ? "end" : "middle" }, text));
  }
  byId(id).replaceChildren(svgElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": unit }, ...parts));
}

const estimated = (keysPerMeasured) => (keysPerMeasured > 1 ? ", estimated" : "");

function drawHistogram(node, keysPerMeasured) {
  const bars = node.ttls.map(([bin, keys]) => ({ keys, title: bin, kind: bin === "none" ? bin : "" }));
  const ticks = node.ttls.map(([bin], at) => [(at + 0.5) / bars.length, bin]);
  drawBars("histogram", bars, ticks, `keys by time left${estimated(keysPerMeasured)}`, keysPerMeasured);
}

function drawTimeline({ span_seconds: span, keys }, keysPerMeasured) {
  const each = span / keys.length;
  const start = Date.parse(audit.takenAt) / 1000;
  const clock = (time, from, to) => new Date(time * 1000).toISOString().replace("T", " ").slice(from, to);
  const bars = keys.map((keys, at) => ({ keys, title: `from ${clock(start + at * each, 0, 19)} UTC` }));
  const [step, from, to] = span > 86400 ? [span / 3, 0, 10] : [span / 4, 11, span > 60 ? 16 : 19];
  const ticks = [];
  for (let time = Math.ceil(start / step) * step; time < start + span; time += step) {
    ticks.push([(time - start) / span, clock(time, from, to)]);
  }
  const unit = `keys that expire in each ${duration(each)}${estimated(keysPerMeasured)}`;
  drawBars("timeline", bars, ticks, unit, keysPerMeasured);
}

// Returns a function that draws it again.
function showTimeline({ timeline, keysPerMeasured }) {
  const expiring = timeline.map(({ keys }) => keys.reduce((sum, each) => sum + each, 0));
  if (!expiring.at(-1)) {
    byId("timeline").append(element("p", {}, `No key that was measured expires within ${duration(timeline.at(-1).span_seconds)}.`));
    return () => {};
  }
  // At first, the shortest span that has the next storm, or else in which most of the keys expire.
  const stormMs = Date.parse(document.querySelector("#first [data-at]:not([hidden])")?.dataset.at) - Date.parse(audit.takenAt);
  let chosen = timeline.findIndex(({ span_seconds }) => span_seconds * 1000 > stormMs);
  if (chosen < 0) chosen = expiring.findIndex((keys) => keys >= 0.8 * expiring.at(-1));
  const mark = chooser("span", timeline.map(({ span_seconds }) => duration(span_seconds)), (at) => ((chosen = at), draw()));
  function draw() {
    mark(chosen);
    drawTimeline(timeline[chosen], keysPerMeasured);
  }
  draw();
  return draw;
}
