// Lesson 6: four groups of keys, and what each policy does to them as new ones are written.

import { html, onPress, set, setText, showFigures, svg } from "./dom.js";
import { noEffect, showMeaning, showSteps } from "./guide.js";
import { cardsOf, connect } from "./lesson.js";
import { kilobytes, megabytes, plural } from "./units.js";

const GROUPS = {
  product: "No TTL. Read very often, last an hour ago.",
  search: "No TTL. Hardly ever read, last 10 s ago.",
  page: "TTL 30 days. Read often, last 10 min ago.",
  session: "TTL 1 day. Read at times, last 1 min ago.",
  new: "No TTL. The keys that you write.",
};
// The group that each policy should take first, and why.
const FIRST_CHOICES = {
  "allkeys-lru": ["product", "they have gone unread the longest, however popular they once were"],
  "allkeys-lfu": ["search", "they are read least often, however recently"],
  "volatile-lru": ["page", "of the keys with a TTL, they have gone unread the longest"],
  "volatile-ttl": ["session", "they would have expired soonest anyway"],
};
const WRITE_PAUSE_MS = matchMedia("(prefers-reduced-motion)").matches ? 0 : 140;
const LIMIT_AT = 92; // percent of the meter's width

const [card] = cardsOf("eviction");
const groups = {};
for (const [group, description] of Object.entries(GROUPS)) {
  groups[group] = html("div", { "data-group": group });
  const label = html("p", {}, html("b", {}, `${group}:*`), description);
  card.querySelector(".groups").append(label, groups[group]);
}

const meter = set(card.querySelector(".memory"), { height: 46 });
const [title, bar, limitLabel] = [
  svg("text", { class: "title", y: 14 }),
  svg("rect", { y: 24, height: 16, rx: 5 }),
  svg("text", { class: "end", x: "100%", y: 14 }),
];
const track = svg("rect", { class: "track", y: 24, width: "100%", height: 16, rx: 5 });
const mark = svg("line", { class: "mark", x1: `${LIMIT_AT}%`, x2: `${LIMIT_AT}%`, y1: 20, y2: 44 });
meter.append(title, track, bar, mark, limitLabel);

let latest;
let round = 0; // a new start ends the writes that are still to come
let restarts = 0; // under way
const tried = new Set(); // the policies under which the server has been full

function drawGroup(group, keys) {
  const row = groups[group];
  while (row.children.length < keys.length) row.append(html("span", { role: "img" }));
  keys.forEach(({ name, status }, at) => {
    const [tone, face] = {
      kept: [group === "new" ? "green" : "blue", name?.split(":")[1]],
      evicted: ["evicted", "×"],
      deleted: ["hollow", "DEL"],
      refused: ["red", "OOM"],
      unwritten: ["unwritten", ""],
    }[status];
    const label = name ? `${name} ${status}` : "not written";
    set(row.children[at], { class: `tile ${tone}`, "aria-label": label, title: label }).textContent = face;
  });
}

function explain({ policy, table, used, limit }, refused) {
  const evicted = table.filter(({ status }) => status === "evicted");
  const countIn = (group) => evicted.filter(({ name }) => name.startsWith(`${group}:`)).length;
  const losses = Object.keys(GROUPS).filter(countIn).map((group) => `${countIn(group)} of ${group}:*`);
  const [first, why] = FIRST_CHOICES[policy] ?? [];
  const isFull = evicted.length || refused;
  const evictions = `To make room, ${policy} evicted ${plural(evicted.length, "key")} that had not expired: ${losses.join(", ")}.`;
  const accepted = table.filter(({ name, status }) => name.startsWith("new:") && status !== "refused").length;
  const deleted = table.filter(({ status }) => status === "deleted").length;
  if (isFull) tried.add(policy);
  showSteps(card, tried.size, tried.size > 1, tried.has("noeviction"));
  showMeaning(
    card,
    deleted && `Another client deleted ${plural(deleted, "key")}, which is not eviction. Press Start again for a new set.`,
    accepted && !isFull && used <= limit && `Nothing was evicted yet, because the server is still ${kilobytes(limit - used)} under its limit. Write more keys.`,
    evicted.length && (countIn(first)
      ? `${evictions} It starts with ${first}:*, because ${why}.`
      : noEffect(`${evictions} It should have started with ${first}:*. Reading a key changes its place in the order, so another client may have read them. Press Start again.`)),
    refused && `The server accepted ${plural(accepted, "write")}. It refused ${refused} with an OOM (out of memory) error, because ${first ? "no key with a TTL is left, and this policy may evict no other" : "noeviction never removes a key"}. Reads and deletes still work.`,
    used > limit && `The server is ${kilobytes(used - limit)} over its limit. It checks the limit before a write and not after, so the last write that it accepted took it over.${isFull ? "" : " Write another key."}`,
  );
}

function draw(state) {
  latest = state;
  const { policy, table, writesLeft, used, limit } = state;
  if (!restarts) card.querySelector(`[value=${policy}]`).checked = true;
  for (const group of Object.keys(GROUPS)) {
    const unwritten = Array(group === "new" ? writesLeft : 0).fill({ status: "unwritten" });
    drawGroup(group, [...table.filter(({ name }) => name.startsWith(`${group}:`)), ...unwritten]);
  }
  title.textContent = meter.ariaLabel = `Used: ${megabytes(used)}`;
  limitLabel.textContent = `maxmemory ${megabytes(limit)}`;
  const width = `${Math.min(100, (LIMIT_AT * used) / limit)}%`;
  set(bar, { class: `bar ${used > limit ? "red" : "blue"}`, width });
  const refused = table.filter(({ status }) => status === "refused").length;
  showFigures(card, { "Keys evicted": state.evicted, "Keys expired": state.expired, "Writes refused": refused });
  for (const button of card.querySelectorAll("[data-writes]")) button.ariaDisabled = !writesLeft;
  setText(card.querySelector(".notice"), writesLeft ? "" : "The picture has no room for more new keys. Press Start again, or choose another policy.");
  explain(state, refused);
}

const act = connect(card, draw, { pause: () => 1000 });

async function restart() {
  round++;
  restarts++;
  await act("restart", { policy: card.querySelector("[name=policy]:checked")?.value });
  restarts--;
}

card.addEventListener("change", restart);
onPress(card, "[data-restart]", restart);
onPress(card, "[data-writes]", async ({ writes }) => {
  const mine = round;
  for (let left = writes; left > 0 && mine === round && latest?.writesLeft; left--) {
    if (!(await act("write"))) return;
    await new Promise((resume) => setTimeout(resume, WRITE_PAUSE_MS));
  }
});
