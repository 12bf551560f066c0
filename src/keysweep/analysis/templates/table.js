// A phone shows only the columns that are not "wide". Choosing a shape there gives the rest.
const COLUMNS = [
  { label: "Shape", field: "shape" },
  { label: "Memory", field: "memory", needsSizes: true },
  { label: "Memory with no TTL", field: "noTtlMemory", needsSizes: true },
  { label: "Keys", field: "keys", isWide: true },
  { label: "Keys with no TTL", field: "noTtlKeys", isWide: true },
  { label: "Largest key", field: "largest", needsSizes: true, isWide: true },
  { label: "Type", field: "types", isWide: true, isText: true },
];
const FIRST_ROWS = 40; // groups start open while the table is shorter than this
const FIRST_CHANGES = 15;
const SMALL_SHARE = 0.02; // smaller groups start closed

const cell = ([value, aside], kind) => element("td", { class: kind }, value, element("small", {}, aside));

// The shapes of the groups that start open.
function groupsToOpen(nodes, mostRows, isSmall = () => false) {
  const open = new Set();
  for (let rows = nodes.length, queue = [...nodes]; queue.length; ) {
    const node = queue.shift();
    if (isSmall(node) || rows + node.children.length > mostRows) continue;
    rows += node.children.length;
    open.add(node.shape);
    queue.push(...node.children);
  }
  return open;
}

// Fills the table `id` with groups that open and close. It keeps `place`, { open, count }, up to date.
function drawTree(id, nodes, place, { order = () => 0, nameOf, cellsOf }) {
  const visible = (nodes, depth) => nodes.toSorted(order).flatMap((node) =>
    [{ node, depth }, ...(place.open.has(node.shape) ? visible(node.children, depth + 1) : [])]);
  const draw = () => drawRows(id, visible(nodes, 0), rowOf, place.count, (upTo) => ((place.count = upTo), draw()));

  function toggle({ shape }, at) {
    if (!place.open.delete(shape)) place.open.add(shape);
    place.count = Math.max(place.count, at + FIRST_ROWS);
    draw();
    byId(id).tBodies[0].rows[at].querySelector("button").focus();
  }

  function rowOf({ node, depth }) {
    const isOpen = place.open.has(node.shape);
    const expander = node.children.length
      ? element("button", {
        class: "expander",
        "aria-expanded": isOpen,
        "aria-label": `Shapes in ${node.shape}`,
        onclick: () => toggle(node, row.sectionRowIndex),
      }, isOpen ? "▾" : "▸")
      : element("span", { class: "expander" });
    const name = element("div", { class: "name", style: `--depth:${depth}` }, expander, nameOf(node));
    const row = element("tr", {}, element("td", {}, name), ...cellsOf(node));
    return row;
  }

  draw();
}

// `show` draws what is under a node, afresh or as it was when `place` was called.
function makeTable(hasSizes, onChoice) {
  const columns = COLUMNS.filter((column) => hasSizes || !column.needsSizes);
  const classOf = ({ field, isWide, isText }) =>
    [field === "shape" || isText ? "" : "number", isWide && hasSizes ? "wide" : ""].join(" ");
  let [nodes, place] = [[], { sortedBy: columns[1].field, direction: -1 }];

  function draw() {
    const { sortedBy, direction } = place;
    columns.forEach(({ field }, at) => {
      const state = field !== sortedBy ? "none" : direction > 0 ? "ascending" : "descending";
      headings[at].setAttribute("aria-sort", state);
    });
    drawTree("tree", nodes, place, {
      order: ({ [sortedBy]: x }, { [sortedBy]: y }) => direction * (x < y ? -1 : x > y ? 1 : 0),
      nameOf: (node) => element("button", { onclick: () => onChoice(node) }, code(node.shape)),
      cellsOf: (node) => columns.slice(1).map((column) => cell(node.cells[column.field], classOf(column))),
    });
  }

  function sortBy(field) {
    place.direction = field === place.sortedBy ? -place.direction : field === "shape" ? 1 : -1;
    place.sortedBy = field;
    draw();
  }

  const headings = columns.map((column) => element("th", { class: classOf(column) },
    column.isText ? column.label : element("button", { onclick: () => sortBy(column.field) }, column.label)));
  byId("tree").tHead.append(element("tr", {}, ...headings));

  function show(top, earlier) {
    const isSmall = (node) => node.keys < SMALL_SHARE * top.keys && node.memory <= SMALL_SHARE * top.memory;
    nodes = top.children.length ? top.children : [top];
    place = earlier ?? { ...place, open: groupsToOpen(top.children, FIRST_ROWS, isSmall), count: FIRST_ROWS };
    draw();
  }
  return { show, place: () => place };
}

function showChanges(changes) {
  drawTree("changes", changes, { open: groupsToOpen(changes, FIRST_CHANGES), count: FIRST_CHANGES }, {
    nameOf: ({ shape, state }) => element("span", {}, code(shape), " ", element("span", { class: "quiet" }, state)),
    cellsOf: ({ keys, memory }) => [cell(keys, "number"), cell(memory, "number")],
  });
}
