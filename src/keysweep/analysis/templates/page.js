// The page may be read long after the audit, so only the reader's clock can say how soon a storm is.
function showTimes() {
  const secondsTo = (time) => (Date.parse(time) - Date.now()) / 1000;
  const write = (node, text) => node.textContent !== text && (node.textContent = text);
  const age = -secondsTo(audit.takenAt);
  write(byId("age"), age >= 60 ? `(${roughly(age)} ago)` : "");
  for (const storm of document.querySelectorAll("[data-at]")) {
    const [left, isLate] = [secondsTo(storm.dataset.at), secondsTo(storm.dataset.before) <= 0];
    const advice = isLate ? " It is too late for this audit's command; run the audit again for a new one." : "";
    write(storm.querySelector(".when"), left > 0 ? `That is in ${roughly(left)}.${advice}` : `That was ${roughly(-left)} ago.`);
    storm.querySelectorAll(".command, .left-out").forEach((part) => (part.hidden = isLate));
  }
  const storms = [...document.querySelectorAll("#first [data-at]")];
  const next = storms.find((storm) => secondsTo(storm.dataset.at) > 0) ?? storms.at(-1);
  for (const storm of storms) storm.hidden = storm !== next;
}
showTimes();
setInterval(showTimes, 1000);

if (audit.changes.length) showChanges(audit.changes);
if (audit.tree.keys) {
  const redraws = [explore(audit), showTimeline(audit)];
  // Only the width matters, and a phone changes its height while the reader scrolls.
  let width = innerWidth;
  addEventListener("resize", () => {
    if (width !== innerWidth) redraws.forEach((redraw) => redraw());
    width = innerWidth;
  });
}

document.querySelectorAll(".command").forEach(addCopyButton);

// These are not links, since the address holds the view.
for (const button of document.querySelectorAll("[data-go]")) {
  button.addEventListener("click", () => {
    byId(button.dataset.go).focus({ preventScroll: true });
    byId(button.dataset.go).scrollIntoView();
  });
}

byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
