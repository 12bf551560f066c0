"use strict";
// Key names are untrusted text: they only ever become text nodes and attribute values.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}
const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svgElement = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
const audit = JSON.parse(byId("data").textContent);
const code = (text) => element("code", {}, text);
const whole = (number) => number.toLocaleString("en");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

// Returns a function that marks one of the buttons as chosen.
function chooser(id, labels, onChoice) {
  const buttons = labels.map((label, at) => element("button", { onclick: () => onChoice(at) }, label));
  byId(id).replaceChildren(...buttons);
  return (chosen) => buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
}

// Fills the table `id` with the first `count` items, and `id`-more with a way to the others.
function drawRows(id, items, rowOf, count, onMore) {
  const body = byId(id).tBodies[0];
  body.replaceChildren();
  for (const item of items.slice(0, count)) body.append(rowOf(item));
  const more = (label, upTo) => element("button", {
    class: "controls",
    onclick() {
      onMore(upTo);
      fill(body.rows[count], { tabindex: -1 }, []).focus();
    },
  }, label);
  const rest = items.length - count;
  byId(`${id}-more`).replaceChildren(...(rest > 0 ? [
    `The first ${whole(count)} of ${whole(items.length)} rows.`,
    ...(rest > 100 ? [more("Show 100 more", count + 100)] : []),
    more("Show all", Infinity),
  ] : []));
}

function addCopyButton(command) {
  const text = command.querySelector("pre");
  async function copy() {
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      // Browsers keep the clipboard from a page that was served over plain HTTP.
      getSelection().selectAllChildren(text);
      button.textContent = "Press Ctrl+C";
    }
  }
  const reset = () => (button.textContent = "Copy");
  const button = element("button", { class: "controls", "aria-live": "polite", onclick: copy, onblur: reset }, "Copy");
  command.append(button);
}
