// A card whose experiments run while another client's latency is charted.

import { drawChart, waitAxis } from "./chart.js";
import { hasChanged, html, onPress } from "./dom.js";
import { connect } from "./lesson.js";
import { count, duration } from "./units.js";

const isRunning = (run) => run?.phase === "loading" || run?.phase === "running";

function progressOf(run) {
  if (!run) return "not run yet";
  if (run.phase === "failed") return `failed: ${run.error}`;
  if (run.phase === "loading") return "filling the server…";
  return run.found ? `running… ${count(run.found)} keys` : "running…";
}

// `methods` gives each method's name, `columns` each heading's text for a finished run.
export function connectTimed(card, { methods, columns, height = 280, given, drawMore }) {
  const buttons = [...card.querySelectorAll("[data-method]")];
  const results = card.querySelector(".results");
  columns = {
    ...columns,
    "p99 latency": (run) => duration(run.p99),
    "Worst latency": (run) => duration(run.worst),
  };

  function row({ method, tone, name, run }) {
    const cells =
      run?.phase === "done"
        ? Object.values(columns).map((show) => html("td", {}, show(run)))
        : [html("td", { colspan: Object.keys(columns).length }, progressOf(run))];
    const attributes = {
      class: tone,
      "data-run": method,
      "data-phase": run?.phase ?? "",
    };
    return html("tr", attributes, html("th", { scope: "row" }, name), ...cells);
  }

  function draw(state) {
    const rows = buttons.map(({ dataset: { method }, className: tone }) => {
      const run = state.runs[method];
      return { method, tone, run, name: methods[method](run) };
    });
    const started = rows.filter(({ run }) => run);
    const points = started.flatMap(({ run }) => run.waits);
    const seconds = Math.max(1, ...points.map(([time]) => time));
    drawChart(card.querySelector(".waits"), {
      title: "Another client's worst latency in each 50 ms (log scale)",
      height,
      axis: waitAxis(Math.max(0, ...points.map(([, wait]) => wait))),
      seconds,
      lines: started.map(({ tone, name, run }) => ({ tone, name, points: run.waits, isLive: isRunning(run) })),
      empty: started.some(({ run }) => isRunning(run)) ? "Filling the server…" : "Press a button above.",
    });
    if (hasChanged(results, state.runs)) {
      const headings = Object.keys(columns).map((name) => html("th", { scope: "col" }, name));
      const head = html("thead", {}, html("tr", {}, html("td"), ...headings));
      results.replaceChildren(html("table", {}, head, html("tbody", {}, ...rows.map(row))));
    }
    for (const button of buttons) button.ariaDisabled = state.busy;
    drawMore?.(state, rows, seconds);
  }

  const isBusy = (state) => state.busy || Object.values(state.runs).some(isRunning);
  const act = connect(card, draw, (state) => (isBusy(state) ? 150 : 1000));
  onPress(card, "[data-method]", ({ method }) => act("run", { method, ...given?.() }));
}
