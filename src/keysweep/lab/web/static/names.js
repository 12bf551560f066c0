// Lesson 1: a typed key in pieces, and a typed pattern over the sample tree.

import { hasChanged, html, onPress, set, svg } from "./dom.js";
import { showMeaning } from "./guide.js";
import { cardsOf, connect } from "./lesson.js";
import { plural } from "./units.js";

const [nameCard, patternCard] = cardsOf("names");
const tree = patternCard.querySelector(".tree");
const ROW = 28;
const LETTER = 7.3; // the width of one, in the tree's font
const PLACEHOLDERS = {
  "<int>": "any whole number",
  "<hex>": "any id made of digits and the letters a to f",
  "<uuid>": "any random id in the standard form of 36 characters",
  "<id>": "any other id",
  "<email>": "any email address",
  "<date>": "any date",
  "<url>": "any web address",
  "<json>": "any data in the JSON format",
  "<ip>": "any network address",
  "<ip6>": "any network address of the long kind",
  "<mac>": "any network card's address",
};

function explainShape(shape) {
  const used = Object.keys(PLACEHOLDERS).filter((mark) => shape.includes(mark));
  if (!used.length) return `Its shape is ${shape}: no part of it stands apart as an id.`;
  const meanings = used.map((mark) => `${mark} stands for ${PLACEHOLDERS[mark]}`).join(", and ");
  const isInside = shape.split(":").some((segment) => used.some((mark) => segment !== mark && segment.includes(mark)));
  return `Its shape is ${shape}, where ${meanings}.${isInside ? " An id is replaced even where it is only a part of a segment." : ""} Keys of one shape usually hold the same kind of data.`;
}

function drawName({ segments, bytes, shape, flaws }) {
  const pieces = nameCard.querySelector(".segments");
  if (!hasChanged(pieces, segments)) return;
  if (!segments) {
    nameCard.querySelectorAll(".segments, .findings").forEach((part) => part.replaceChildren());
    return showMeaning(nameCard);
  }
  const shown = [...pieces.children].map((piece) => piece.textContent);
  pieces.replaceChildren(
    ...segments.flatMap((segment, at) => {
      const piece = html("span", { class: ["blue", "green", "amber"][at % 3] }, segment);
      if (segment === shown[at]) piece.style.animation = "none";
      return at ? [":", piece] : [piece];
    }),
  );
  const finding = (tone, title, reason) => html("p", { class: tone }, html("strong", {}, title), " ", reason);
  nameCard.querySelector(".findings").replaceChildren(
    ...flaws.map(({ title, reason }) => finding("red", `${title}.`, reason)),
    flaws.length ? "" : finding("green", "Looks fine.", "None of the usual mistakes is in this key."),
  );
  showMeaning(
    nameCard,
    `To the server this key is just ${plural(bytes, "byte")}, and it would accept it. ${segments.length > 1 ? `To you it has ${segments.length} segments.` : "It has no colon, so it is all one segment."}`,
    explainShape(shape),
  );
}

// One node for each distinct start of a name, on the row of its first key.
function nodesOf(sample) {
  const nodes = new Map();
  sample.forEach((name, row) => {
    let parent = null;
    name.split(":").forEach((segment, depth, all) => {
      const path = all.slice(0, depth + 1).join(":");
      if (!nodes.has(path)) nodes.set(path, { segment, depth, row, parent, keys: [], path });
      parent = nodes.get(path);
      parent.keys.push(name);
    });
  });
  return [...nodes.values()];
}

function drawTree({ sample, matched, added, restored }) {
  const width = tree.clientWidth;
  const hasRoomForNames = width > 560;
  const pitch = (hasRoomForNames ? width - 200 : width + 24) / 3;
  const left = (node) => node.depth * pitch;
  const right = (node) => left(node) + node.segment.length * LETTER + 18;
  const middle = (node) => node.row * ROW + ROW / 2;
  const nodes = nodesOf(sample);
  const branch = (node) => {
    const bend = left(node) - 28;
    return `M${right(node.parent)} ${middle(node.parent)}H${bend}c20 0 8 ${middle(node) - middle(node.parent)} 28 ${middle(node) - middle(node.parent)}`;
  };
  const box = (node) =>
    svg(
      "g",
      {},
      svg("rect", { x: left(node), y: middle(node) - 11, width: right(node) - left(node), height: 22, rx: 6 }),
      svg("text", { x: left(node) + 9, y: middle(node) + 4 }, node.segment),
    );
  const whole = (name, row) =>
    svg("g", { "data-key": name }, svg("text", { class: "end", x: width, y: middle({ row }) + 4 }, hasRoomForNames ? name : ""));
  const children = nodes.filter((node) => node.parent);
  if (hasChanged(tree, width)) {
    set(tree, { height: sample.length * ROW }).replaceChildren(
      ...children.map((node) => svg("path", { d: branch(node) })),
      ...nodes.map(box),
      ...sample.map(whole),
    );
  }
  const keysOfEach = [...children, ...nodes].map((node) => node.keys).concat(sample.map((name) => [name]));
  keysOfEach.forEach((keys, at) => {
    tree.children[at].classList.toggle("matched", keys.some((name) => matched?.includes(name)));
  });
  if (!matched) return showMeaning(patternCard);
  const isSession = (name) => name.startsWith("session:");
  const others = matched.filter((name) => !isSession(name));
  const missed = sample.filter((name) => isSession(name) && !matched.includes(name));
  const names = matched.length ? `: ${matched.join(", ")}.` : ". A pattern must match the whole key, and case matters.";
  showMeaning(
    patternCard,
    `It matches ${matched.length} of ${sample.length} keys${names}`,
    added && `It also matches ${plural(added, "key")} that another client added, which the picture leaves out.`,
    restored && `The lab has put back ${plural(restored, "key")} that another client deleted.`,
    missed.length && `It misses ${missed.length} of the 3 sessions: ${missed.join(", ")}.`,
    others.length && `If you deleted the sessions with this pattern, you would ${missed.length ? "" : "also "}lose ${others.join(", ")}.`,
    !missed.length && !others.length && !added && "Those are all the sessions and nothing else, so this pattern is safe for deleting them.",
  );
}

for (const [card, action, draw] of [[nameCard, "inspect", drawName], [patternCard, "match", drawTree]]) {
  const act = connect(card, draw, { stillTrue: ({ sample }) => ({ sample }) });
  const input = card.querySelector("input");
  const ask = () => card.checkVisibility() && act(action, { [input.name]: input.value });
  input.addEventListener("input", ask);
  addEventListener("lesson", ask);
  onPress(card, ".examples button", (_, button) => {
    input.value = button.textContent;
    ask();
  });
}
