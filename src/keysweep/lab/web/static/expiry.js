// Lesson 5, on the real server: expired keys that stay in memory, and an expiry storm.

import { countAxis, drawChart } from "./chart.js";
import { html, onPress, set, showFigures } from "./dom.js";
import { cardsOf, connect } from "./lesson.js";
import { connectTimed } from "./timed.js";
import { count, megabytes } from "./units.js";

const [expired] = cardsOf("expired");
const reports = expired.querySelector(".reports");

function drawReports({ reports: length, left, read, visible, held, memory }) {
  if (!reports.firstChild) {
    reports.append(...Array.from({ length }, (_, at) => html("button", { "data-number": at + 1 })));
    onPress(reports, "button", ({ number }) => act("read", { number: Number(number) }));
  }
  const isWritten = left !== null;
  [...reports.children].forEach((tile, at) => {
    const [tone, status] =
      !isWritten ? ["hollow", "not written"]
      : read.includes(at + 1) || !held ? ["hollow", "freed"]
      : left > 0 ? ["blue", `${left.toFixed(1)} s`]
      : ["amber", "expired"];
    set(tile, { class: `tile ${tone}` }).textContent = `report:${at + 1}\n${status}`;
  });
  showFigures(expired, {
    "Reports that KEYS shows": visible ?? "–",
    "Reports still in memory": held ?? "–",
    "The server's used_memory": isWritten ? megabytes(memory) : "–",
  });
}

const act = connect(expired, drawReports, ({ left }) => (left > 0 ? 150 : 1000));

const [storm] = cardsOf("storm");

connectTimed(storm, {
  methods: { storm: () => "All at once", spread: () => "Spread" },
  columns: { Expired: (run) => count(run.expired), "Cycles that used all 25 ms": (run) => count(run.capped) },
  height: 240,
  drawMore: (state, rows, seconds) =>
    drawChart(storm.querySelector(".left"), {
      title: "Keys in memory",
      height: 160,
      axis: countAxis(state.keys),
      seconds,
      lines: rows.map(({ tone, run }) => ({ tone, points: run?.keysLeft ?? [], isLive: run?.phase === "running" })),
      empty: "",
    }),
});
