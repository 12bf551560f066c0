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

function chooser(id, labels, chosen, onChoice) {
  const buttons = labels.map((label, at) => element("button", { onclick: () => choose(at) }, label));
  function choose(chosen) {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
    onChoice(chosen);
  }
  byId(id).replaceChildren(...buttons);
  choose(chosen);
}
