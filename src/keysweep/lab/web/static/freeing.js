// Lesson 3: which thread pays for freeing one huge hash.

import { hasChanged, set, svg } from "./dom.js";
import { cardsOf } from "./lesson.js";
import { connectTimed } from "./timed.js";
import { duration, megabytes } from "./units.js";

const [card] = cardsOf("freeing");
const picture = card.querySelector(".threads");
const LEFT = 84;
const ROW = 74;

function drawThreads(state, rows) {
  card.querySelector(".aside").textContent = state.lazyByDefault
    ? `${state.server} starts with lazyfree-lazy-user-del on, so its DEL acts like UNLINK. The first button turns that off, as it is in Redis.`
    : `The third button turns on lazyfree-lazy-user-del, which makes DEL act like UNLINK. ${state.server} starts with it off; Valkey 8 and later with it on.`;
  const room = Math.max(100, picture.clientWidth - LEFT);
  const longest = Math.max(1e-6, ...rows.flatMap(({ run }) => [run?.main ?? 0, run?.background ?? 0]));

  function threadBar(y, label, seconds, kind) {
    const width = seconds ? Math.max(2, ((room - 70) * seconds) / longest) : 0;
    const words = seconds === undefined ? "" : seconds ? duration(seconds) : "idle";
    return [
      svg("text", { y: y + 14 }, label),
      svg("rect", { class: "track", x: LEFT, y, width: room, height: 20, rx: 5 }),
      svg("rect", { class: `bar ${kind}`, x: LEFT, y, width, height: 20, rx: Math.min(5, width / 2) }),
      svg("text", { class: "value", x: LEFT + width + 8, y: y + 15 }, words),
    ];
  }

  const title = "How long each thread of the server worked";
  if (!picture.firstChild) {
    picture.append(svg("text", { class: "title", y: 14 }, title), ...rows.map(() => svg("g")));
    set(picture, { height: 24 + rows.length * ROW, "aria-label": title });
  }
  rows.forEach(({ tone, name, run }, at) => {
    const group = picture.children[at + 1];
    if (!hasChanged(group, room, run?.main, run?.main && longest)) return;
    set(group, { class: tone, transform: `translate(0 ${26 + at * ROW})` }).replaceChildren(
      svg("text", { class: "value", y: 13 }, name),
      ...threadBar(20, "main", run?.main, ""),
      ...threadBar(44, "background", run?.background, "pale"),
    );
  });
}

connectTimed(card, {
  methods: { del: () => "DEL", unlink: () => "UNLINK", "lazy-del": () => "Lazy DEL" },
  columns: { Freed: (run) => megabytes(run.freed), "Main thread": (run) => duration(run.main) },
  height: 230,
  drawMore: drawThreads,
});
