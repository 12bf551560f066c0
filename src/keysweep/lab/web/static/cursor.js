// Lesson 2: the keys in the table's order, and a cursor that moves through them.

import { set, svg } from "./dom.js";
import { noEffect, showMeaning, showSteps } from "./guide.js";
import { cardsOf, connect } from "./lesson.js";
import { plural } from "./units.js";

const [card] = cardsOf("cursor");
const picture = card.querySelector(".scan");
const ROW = 38;
const pointer = svg("g", { class: "pointer" }, svg("path", { d: "M-10-7h12l-4.5 7v30h-3v-30z" }));
const tiles = new Map(); // kept between draws, so that they glide to their new places
picture.append(pointer);

function toneOf({ name, returned }, isPassed) {
  if (returned) return returned > 1 ? "amber" : "green";
  if (name.startsWith("cart:")) return isPassed ? "red" : "blue";
  return isPassed ? "faded" : "plain";
}

function explain({ table, passed, cursor, over, emptyPages, shrunk, deleted }) {
  const namesOf = (keys) => keys.map(({ name }) => name).join(", ");
  const behind = namesOf(table.filter((key, at) => key.new && key.name.startsWith("cart:") && !key.returned && at < passed));
  const repeated = namesOf(table.filter((key) => key.returned > 1));
  const old = table.filter((key) => key.name.startsWith("cart:") && !key.new);
  showSteps(card, over || cursor !== "0", table.some((key) => key.new), shrunk, over);
  showMeaning(
    card,
    deleted && `Another client deleted ${plural(deleted, "key")}. SCAN promises nothing about those. Press Start again for a new set.`,
    emptyPages && `${plural(emptyPages, "step")} returned no key, although the scan was not over. So an empty page does not mean the end.`,
    behind && `The cursor had already passed the bucket of ${behind}. A scan can miss a key that is created while it runs.`,
    repeated && `The scan returned ${repeated} more than once. When the keyspace shrank, the server merged buckets that the scan had visited with ones that it had not. To miss nothing, the scan read the whole merged bucket. So what you do with each key must be safe to do twice.`,
    shrunk && !repeated && noEffect("A key comes twice only if the keyspace shrinks just after that key was returned, and the scan reached its end first. Press Grow and shrink the keyspace again, for a new scan."),
    over && old.length && `Cursor 0 ended the scan. It returned ${old.filter((key) => key.returned).length} of the ${old.length} matching keys that were there from start to end. That is all that SCAN promises.`,
  );
}

function draw(state) {
  const { table, passed, cursor } = state;
  const columns = Math.max(1, Math.floor(picture.clientWidth / 84));
  const pitch = (picture.clientWidth + 8) / columns;
  const place = (element, at) => {
    const [x, y] = [(at % columns) * pitch, 10 + Math.floor(at / columns) * ROW];
    element.style.transform = `translate(${x}px, ${y}px)`;
  };
  for (const [name, tile] of tiles) {
    if (table.some((key) => key.name === name)) continue;
    tile.remove();
    tiles.delete(name);
  }
  table.forEach((key, at) => {
    if (!tiles.has(key.name)) {
      tiles.set(key.name, svg("g", {}, svg("rect", { height: 28, rx: 7 }), svg("text", { class: "middle", y: 18 })));
      pointer.before(tiles.get(key.name));
    }
    const tile = set(tiles.get(key.name), { class: toneOf(key, at < passed) });
    set(tile.firstChild, { width: pitch - 8, "stroke-dasharray": key.new ? "4 3" : "none" });
    const label = key.returned > 1 ? `${key.name}×${key.returned}` : key.name;
    set(tile.lastChild, { x: (pitch - 8) / 2 }).textContent = label;
    place(tile, at);
  });
  place(pointer, passed);
  set(picture, {
    height: 6 + Math.ceil((table.length + 1) / columns) * ROW,
    "aria-label": `The cursor, ${cursor}, has passed ${passed} of ${table.length} keys`,
  });
  explain(state);
}

connect(card, draw, { pause: () => 1000 });
