// Connects a card to its lesson on the server: it sends actions, and gets the whole state back.

import { hasChanged, html, onPress, set, setText } from "./dom.js";
import { count } from "./units.js";

const OFFLINE = "The lab does not answer. Run keysweep lab again, and open the address it prints.";
const offline = document.querySelector("#offline");

export const cardsOf = (name) => document.querySelectorAll(`[data-lesson=${name}]`);

function showLog(log, entries) {
  if (!hasChanged(log, entries)) return;
  const line = ({ command, reply, note }) =>
    html(
      "div",
      {},
      command && html("kbd", {}, command),
      reply && html("samp", { class: reply.startsWith("(error)") ? "red" : "blue" }, ` ${reply} `),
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

const hasNewLog = (state, before) => JSON.stringify(state.log) !== JSON.stringify(before?.log);

// `pause(state)` is the time in ms until the next poll; without it the card never polls.
// An error stays until the next press, or until `endsError(state, stateBefore)`.
// `stillTrue(state, isOffline)` is what may stay on the card after a request has failed.
export function connect(card, draw, { pause, endsError = hasNewLog, stillTrue = (state) => state } = {}) {
  const source = html("span", { class: "source green" }, "Real server");
  const error = html("p", { class: "error", role: "alert" });
  const log = card.querySelector(".log");
  card.prepend(source);
  [...card.querySelectorAll(".controls")].at(-1).after(error);
  if (log) Object.assign(log, { role: "log", tabIndex: 0, ariaLabel: "Commands and replies" });
  // Lines wrap anew at another width, which would push the newest out of sight.
  if (log) new ResizeObserver(() => (log.scrollTop = log.scrollHeight)).observe(log);
  let state, timer, failedAction;
  let queue = Promise.resolve();

  function fail(isOffline) {
    state &&= stillTrue(state, isOffline);
    if (state && card.checkVisibility()) draw(state);
    return false;
  }

  async function send(action, given) {
    let answer;
    try {
      const request = { method: "POST", body: JSON.stringify(given) };
      answer = await (await fetch(`${card.dataset.lesson}/${action}`, request)).json();
    } catch {
      setText(offline, OFFLINE);
      setText(set(source, { class: "source red" }), "The lab has stopped");
      return fail(true);
    }
    setText(offline, "");
    if (answer.error) {
      failedAction = action;
      setText(error, `${answer.error}.`);
      return fail(false);
    }
    if (action !== "state" || failedAction === "state" || endsError(answer, state)) setText(error, "");
    state = answer;
    setText(set(source, { class: "source green" }), card.dataset.source ?? `Real server: ${state.server}, port ${state.port}`);
    for (const slot of card.querySelectorAll("[data-show]")) {
      setText(slot, count(state[slot.dataset.show]));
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
      if (pause) timer = setTimeout(poll, state && !offline.textContent ? pause(state) : 2000);
    }).catch(reportError);
    return sent;
  }

  function poll() {
    if (pause && card.checkVisibility() && !document.hidden) act("state");
  }

  addEventListener("lesson", poll);
  document.addEventListener("visibilitychange", poll);
  addEventListener("resize", () => state && card.checkVisibility() && draw(state));
  onPress(card, "[data-do]", ({ do: action, ...given }) => act(action, given));
  return act;
}
