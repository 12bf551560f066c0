const { tree, timeline, hasSizes, keysPerMeasured } = JSON.parse(byId("data").textContent);
const measures = hasSizes ? ["memory", "keys"] : ["keys"];
let [breadcrumbs, measure] = [[tree], measures[0]];

function zoom(nodes, takesFocus = false) {
  breadcrumbs = nodes;
  const steps = breadcrumbs.map((node, at) => element("button", {
    "aria-pressed": at === breadcrumbs.length - 1,
    onclick: () => zoom(breadcrumbs.slice(0, at + 1), true),
  }, node.shape));
  byId("breadcrumbs").replaceChildren(...steps);
  drawTreemap(breadcrumbs.at(-1), measure, (node) => zoom([...breadcrumbs, node], true));
  drawHistogram(breadcrumbs.at(-1), keysPerMeasured);
  if (takesFocus) steps.at(-1).focus({ preventScroll: true });
}

chooser("measure", measures.map((name) => `by ${name}`), 0, (at) => {
  measure = measures[at];
  zoom(breadcrumbs);
});
addEventListener("resize", () => zoom(breadcrumbs));

// The shortest span in which most of the keys expire.
const expiring = timeline.map(({ keys }) => keys.reduce((sum, each) => sum + each, 0));
chooser(
  "span",
  timeline.map(({ span_seconds }) => duration(span_seconds)),
  expiring.findIndex((keys) => keys >= 0.8 * expiring.at(-1)),
  (at) => drawTimeline(timeline[at], keysPerMeasured),
);
makeTable(tree);

byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
