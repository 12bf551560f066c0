// Lesson 5: keys that have expired, and still hold their memory.

import { html, onPress, set, showFigures } from "./dom.js";
import { noEffect, showMeaning, showSteps } from "./guide.js";
import { cardsOf, connect } from "./lesson.js";
import { megabytes, plural } from "./units.js";

const [card] = cardsOf("expired");
const tiles = card.querySelector(".reports");

function explain({ reports, left, visible }) {
  const [expired, byGet, byCycle] = ["expired", "freed-by-get", "freed-by-cycle"].map((status) =>
    reports.filter((report) => report.status === status),
  );
  const haveExpired = visible === 0;
  const bytes = expired.reduce((sum, report) => sum + report.bytes, 0);
  showSteps(card, left !== null, haveExpired, byGet.length);
  showMeaning(
    card,
    haveExpired && expired.length && `No client can read a report any more, yet the server still holds ${plural(expired.length, "report")}, or ${megabytes(bytes)}.`,
    byGet.length && `Your GET freed ${plural(byGet.length, "report")}: the server saw that the time had passed, deleted the key and answered nil.`,
    byCycle.length === reports.length
      ? noEffect("The cycle has had time to find every report. Write them again, and read one sooner.")
      : byCycle.length && `The cycle came across ${plural(byCycle.length, "report")} by itself. In time it finds them all.`,
  );
}

function draw(state) {
  const { reports, left, visible, held, memory } = state;
  if (!tiles.firstChild) {
    tiles.append(...reports.map((_, at) => html("button", { "data-number": at + 1 })));
    onPress(tiles, "button", ({ number }) => act("read", { number: Number(number) }));
  }
  reports.forEach(({ name, status }, at) => {
    const [tone, face] = {
      unwritten: ["hollow", "not written"],
      alive: ["blue", `${left?.toFixed(1)} s left`],
      expired: ["amber", "expired, in memory"],
      "freed-by-get": ["hollow", "freed by your GET"],
      "freed-by-cycle": ["hollow", "freed by the cycle"],
      deleted: ["hollow", "deleted by a client"],
    }[status];
    set(tiles.children[at], { class: `tile ${tone}` }).textContent = `${name}\n${face}`;
  });
  showFigures(card, {
    "Reports that a client can see": visible ?? "–",
    "Reports still in memory": held ?? "–",
    "Memory that the server uses": memory ? megabytes(memory) : "–",
  });
  explain(state);
}

const act = connect(card, draw, { pause: ({ visible }) => (visible ? 150 : 1000) });
