// A card's line to its experiment on the server: actions out, the whole state back.

import { hasChanged, html, onPress } from "./dom.js";
import { count } from "./units.js";

const OFFLINE = "The lab does not answer. Run keysweep lab again, and open the address it prints.";
const offline = document.querySelector("#offline");

export const cardsOf = (name) => document.querySelectorAll(`[data-station=${name}]`);

function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showLog(log, entries) {
  if (!hasChanged(log, entries)) return;
  const line = ({ command, reply, note }) =>
    html(
      "div",
      {},
      html("kbd", {}, command),
      html("samp", { class: reply.startsWith("(error)") ? "red" : "blue" }, ` ${reply} `),
      html("em", {}, note),
    );
  // Lines that stay are left in place, so that a screen reader reads only the new ones.
  const lines = entries.map(line);
  const same = lines.findIndex((fresh, at) => !log.children[at]?.isEqualNode(fresh));
  const kept = same < 0 ? lines.length : same;
  while (log.children.length > kept) log.lastChild.remove();
  log.append(...lines.slice(kept));
  log.scrollTop = log.scrollHeight;
}

// `pause(state)` is the time in ms until the next look; without it the card never looks.
export function connect(card, draw, pause) {
  const source = html("span", { class: "source green" }, "Real server");
  const error = html("p", { class: "error", role: "alert" });
  const log = card.querySelector(".log");
  card.prepend(source);
  [...card.querySelectorAll(".controls")].at(-1).after(error);
  if (log) Object.assign(log, { role: "log", tabIndex: 0, ariaLabel: "Commands and replies" });
  let state, timer;
  let queue = Promise.resolve();

  async function send(action, given) {
    let answer;
    try {
      const request = { method: "POST", body: JSON.stringify(given) };
      answer = await (await fetch(`${card.dataset.station}/${action}`, request)).json();
    } catch {
      say(offline, OFFLINE);
      return false;
    }
    say(offline, "");
    if (answer.error || action !== "look") say(error, answer.error ?? "");
    if (answer.error) return false;
    state = answer;
    say(source, card.dataset.source ?? `Real server: ${state.server}, port ${state.port}`);
    for (const slot of card.querySelectorAll("[data-show]")) {
      say(slot, count(state[slot.dataset.show]));
    }
    if (log) showLog(log, state.log);
    if (card.checkVisibility()) draw(state);
    return true;
  }

  // One request at a time, so that an old answer is never drawn over a newer one.
  function act(action, given = {}) {
    const sent = queue.then(() => send(action, given));
    queue = sent.finally(() => {
      clearTimeout(timer);
      if (pause) timer = setTimeout(look, state && !offline.textContent ? pause(state) : 2000);
    }).catch(reportError);
    return sent;
  }

  function look() {
    if (pause && card.checkVisibility() && !document.hidden) act("look");
  }

  addEventListener("lesson", look);
  document.addEventListener("visibilitychange", look);
  addEventListener("resize", () => state && card.checkVisibility() && draw(state));
  onPress(card, "[data-do]", ({ do: action, ...given }) => act(action, given));
  return act;
}
