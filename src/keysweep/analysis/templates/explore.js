// The filter, the treemap, the table and the TTL chart, which all show the same view.
function explore({ tree, hasSizes, keysPerMeasured }) {
  const measures = hasSizes ? ["memory", "keys"] : ["keys"];
  const shapeCount = leavesOf(tree).length;
  const table = makeTable(hasSizes, (node) => open(node.shape));
  const markMeasure = chooser("measure", measures.map((name) => `by ${name}`), (at) => adjust({ by: at ? measures[at] : "" }, table.place()));
  let drawPictures;

  // The entry that is left keeps the reader's place, for Back.
  function open(shape) {
    history.replaceState({ table: table.place(), scroll: scrollY, chosen: shape }, "");
    location.hash = addressOf({ shape });
  }

  // A change that Back does not stop at.
  function adjust(changes, place) {
    history.replaceState(null, "", addressOf(changes));
    draw(place);
  }

  function summary(node) {
    if (node.found) return describeMatches(node);
    return node.children.length ? [describe(node)] : [describe(node), ...details(node)];
  }

  function describeMatches(node) {
    const { shape: pattern, found: { all, some, problem } } = node;
    if (problem) return [`Bad pattern: ${problem}.`];
    const largest = some.toSorted((a, b) => b.memory - a.memory).slice(0, 3).flatMap(({ shape }) => [code(shape), ", "]);
    const doubt = !some.length ? [] : [
      ` In ${plural(some.length, all.length ? "more shape" : "shape")} it depends on the ids, which this page does not hold: `,
      ...largest, `${some.length > 3 ? "and others, " : ""}with ${count(groupOf(tree, some).keys)} in all. `,
      all.length ? "They are left out here. " : "Any number of those may match. ",
      "To count the matches, give the pattern to ", code("keysweep audit"), ".",
    ];
    if (all.length) return [`${whole(all.length)} of ${plural(shapeCount, "shape")} ${all.length > 1 ? "match" : "matches"}: ${describe(node)}`, ...doubt];
    const typed = pattern.replace(/<[a-z]+>/g, "*");
    const wider = [typed, `${typed}*`, `*${typed}*`].find((each) => matching(tree, each).found.all.length);
    const offer = wider ? [" Try ", element("button", { onclick: () => adjust({ filter: wider }) }, code(wider))] : [];
    if (some.length) return ["No shape matches as a whole.", ...doubt, ...offer];
    return [`No key ${audit.isExact ? "" : "in the sample "}matches `, code(pattern), ". As on the command line, a pattern must match the whole key, and case matters.", ...offer];
  }

  function details({ cells, largest, largestName }) {
    const masked = largestName.includes("#") ? ", with # in place of its ids" : "";
    const biggest = largest ? [` The largest key takes ${size(largest)}: `, code(largestName), `${masked}.`] : [];
    return [` Type: ${cells.types[0]}.`, ...biggest];
  }

  function draw(place) {
    const { shape, filter, by } = readView();
    const top = filter ? matching(tree, filter) : tree;
    const below = shape && top.children.map((child) => pathTo(child, shape)).find(Boolean);
    const path = [top, ...(below || [])];
    const node = path.at(-1);
    const measure = measures.includes(by) ? by : measures[0];
    const topName = !top.found ? "All keys" : top.keys && !top.found.all.length ? "Shapes that may match" : "Matching shapes";

    if (byId("filter").value !== filter) byId("filter").value = filter;
    markMeasure(measures.indexOf(measure));
    byId("breadcrumbs").replaceChildren(...path.map((step) => element(
      "button",
      { "aria-current": step === node, onclick: () => open(step === top ? "" : step.shape) },
      step === top ? topName : code(step.shape),
    )));
    byId("totals").replaceChildren(...summary(node));
    byId("results").hidden = !node.keys;
    byId("histogram-of").replaceChildren(node === top ? topName : code(node.shape));
    if (node.keys) table.show(node, place);
    drawPictures = () => {
      drawTreemap(node, measure, (child) => open(child.shape));
      drawHistogram(node, keysPerMeasured);
    };
    drawPictures();
  }

  function arrive() {
    const { table: place, scroll, chosen } = history.state ?? {};
    draw(place);
    const name = [...byId("tree").querySelectorAll("td code")].find((name) => name.textContent === chosen);
    (name?.parentNode ?? byId("breadcrumbs").lastChild).focus({ preventScroll: true });
    if (place) return scrollTo(0, scroll);
    const { top } = byId("breadcrumbs").getBoundingClientRect();
    if (top < 0 || top > innerHeight - 200) byId("explore").scrollIntoView();
  }

  byId("filter").addEventListener("input", (event) => adjust({ filter: event.target.value, shape: "" }));
  addEventListener("hashchange", arrive);
  history.scrollRestoration = "manual"; // or Back would scroll away from the view that it returns to
  if (location.hash || history.state) arrive();
  else draw();
  return () => drawPictures();
}
