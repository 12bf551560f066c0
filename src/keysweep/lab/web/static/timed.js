// A card whose experiments run while another client's latency is charted.

import { drawChart, waitAxis } from "./chart.js";
import { hasChanged, html, onPress, setText } from "./dom.js";
import { connect } from "./lesson.js";
import { count, duration } from "./units.js";

const LEGEND = "A line is solid and shaded while the work ran, and dotted before and after. The labels and the table count only the solid part.";

const isRunning = (run) => run?.phase === "loading" || run?.phase === "running";

function progressOf(run) {
  if (!run) return "not run yet";
  if (run.phase === "failed") return `failed: ${run.error}`;
  if (run.phase === "stopped") return "stopped, so there is no result";
  if (run.phase === "loading") return "filling the server…";
  return run.found ? `running… ${count(run.found)} keys` : "running…";
}

function unfinishedOf({ name, run }) {
  if (!run?.unfinished) return [];
  const { phase, error } = run.unfinished;
  return `${name}: the last run ${phase === "failed" ? `failed (${error})` : "was stopped"}, so the result below is the earlier one.`;
}

function noticeOf(busy, rows) {
  if (!busy) return rows.flatMap(unfinishedOf).join(" ");
  if (busy.stopping) return "Stopping. The server first finishes the command that it is running.";
  return `Running ${busy.title}. The other runs wait until it ends.`;
}

function withRunsStopped(state) {
  const stopped = ([name, run]) => [name, isRunning(run) ? { ...run, phase: "stopped" } : run];
  return { ...state, busy: null, runs: Object.fromEntries(Object.entries(state.runs).map(stopped)) };
}

function drawTable(results, columns, rows) {
  const headings = Object.keys(columns);
  function row({ method, tone, name, run }) {
    const cells =
      run?.phase === "done"
        ? headings.map((heading) => html("td", { "data-heading": heading }, columns[heading](run)))
        : [html("td", { colspan: headings.length }, progressOf(run))];
    const attributes = { class: tone, "data-run": method, "data-phase": run?.phase ?? "" };
    return html("tr", attributes, html("th", { scope: "row" }, name), ...cells);
  }
  const head = html("tr", {}, html("td"), ...headings.map((name) => html("th", { scope: "col" }, name)));
  results.replaceChildren(html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows.map(row))));
}

// `methods` gives each method's name, and `columns` each heading's text for a finished run.
// `explain` gets the finished runs by method, the state, and all the finished rows.
export function connectTimed(card, { methods, columns, explain, height = 260, given, drawMore, toneOf }) {
  const buttons = [...card.querySelectorAll("[data-method]")];
  const results = card.querySelector(".results");
  const notice = card.querySelector(".notice");
  const latencies = { "Worst latency": (run) => duration(run.worst), "p99 latency": (run) => duration(run.p99) };
  let busy = null;
  let rows = [];
  let isStarting = false;

  card.querySelector(".waits").after(html("p", { class: "legend" }, LEGEND));

  function drawButtons() {
    for (const button of buttons) button.ariaDisabled = Boolean(busy) || isStarting;
    card.querySelector("[data-do=stop]").ariaDisabled = busy ? busy.stopping : !isStarting;
    setText(notice, noticeOf(busy, rows));
  }

  function draw(state) {
    rows = buttons.flatMap(({ dataset: { method }, className: tone }) => {
      const names = Object.keys(state.runs).filter((name) => name.split(":")[0] === method);
      const runs = names.length ? names.sort().map((name) => state.runs[name]) : [undefined];
      return runs.map((run) => ({ method, tone: toneOf?.(method, run) ?? tone, run, name: methods[method](run) }));
    });
    const started = rows.filter(({ run }) => run);
    const finished = started.filter(({ run }) => run.phase === "done").map(({ method, name, run }) => ({ ...run, method, name }));
    const points = started.flatMap(({ run }) => run.waits);
    const seconds = Math.max(1, ...points.map(([time]) => time));
    drawChart(card.querySelector(".waits"), {
      title: "Other client's worst latency (log scale)",
      height,
      axis: waitAxis(Math.max(0, ...points.map(([, wait]) => wait))),
      seconds,
      lines: started.map(({ tone, name, run }) => ({
        tone,
        points: run.workWaits,
        context: run.waits,
        isLive: isRunning(run),
        peak: run.phase === "done" && { name, time: run.worstAt, value: run.worst },
      })),
      empty: started.some(({ run }) => isRunning(run)) ? "Filling the server…" : "Press a button above.",
    });
    if (hasChanged(results, state.runs)) drawTable(results, { ...columns, ...latencies }, rows);
    busy = state.busy;
    drawButtons();
    drawMore?.(state, rows, seconds);
    explain(Object.fromEntries(finished.map((run) => [run.method, run])), state, finished);
  }

  const act = connect(card, draw, {
    pause: (state) => (state.busy ? 300 : 500), // drawing more often would disturb the measurement
    endsError: (state) => !state.busy, // another tab may have started a run just before this one
    stillTrue: (state, isOffline) => (isOffline ? withRunsStopped(state) : state),
  });
  onPress(card, "[data-method]", async ({ method }) => {
    isStarting = true;
    drawButtons();
    await act("run", { method, ...given?.() });
    isStarting = false;
    drawButtons();
  });
}
