const COLUMNS = [
  ["Shape", "shape"], ["Keys", "keys"], ["Memory", "memory"], ["No TTL", "noTtl"],
  ["TTLs"], ["Types"], ["Largest", "largest"], ["Largest key"],
];
const OPEN_ROWS = 60; // groups start open while the table is shorter than this

function makeTable(tree) {
  const open = new Set([tree]);
  let [sortedBy, direction] = [null, -1];
  for (let rows = tree.children.length, queue = [...tree.children]; queue.length; ) {
    const node = queue.shift();
    if (rows + node.children.length > OPEN_ROWS) continue;
    rows += node.children.length;
    open.add(node);
    queue.push(...node.children);
  }

  function order(a, b) {
    const [x, y] = [a[sortedBy], b[sortedBy]];
    return direction * (x < y ? -1 : x > y ? 1 : 0);
  }

  function spark(node) {
    const most = Math.max(1, ...node.ttls.map(([, keys]) => keys));
    const title = node.ttls.filter(([, keys]) => keys).map(([bin, keys]) => `${bin}: ${keys}`);
    const bars = node.ttls.map(([, keys]) => element("i", { style: `height:${(100 * keys) / most}%` }));
    return element("span", { class: "spark", role: "img", title: title.join(", ") }, ...bars);
  }

  function rowsOf(node, depth, focused) {
    const isOpen = open.has(node);
    const toggle = () => (open[isOpen ? "delete" : "add"](node), drawRows(node));
    const expander = node.children.length
      ? element("button", { class: "expander", "aria-expanded": isOpen, "aria-label": node.shape, onclick: toggle }, isOpen ? "▾" : "▸")
      : element("span", { class: "expander" });
    if (node === focused) queueMicrotask(() => expander.focus());
    const number = (name) => element("td", { class: "number" }, node.text[name]);
    const row = element("tr", {},
      element("td", { style: `padding-left:${8 + 16 * depth}px` }, expander, element("code", {}, node.shape)),
      ...["keys", "memory", "noTtl"].map(number),
      element("td", {}, spark(node)),
      element("td", {}, node.text.types),
      number("largest"),
      element("td", { class: "quiet" }, element("code", {}, node.children.length ? "" : node.text.largestName)),
    );
    const children = isOpen ? [...node.children].sort(order) : [];
    return [row, ...children.flatMap((child) => rowsOf(child, depth + 1, focused))];
  }

  const drawRows = (focused) => byId("tree").tBodies[0].replaceChildren(...rowsOf(tree, 0, focused));

  function sortBy(name, heading) {
    direction = name === sortedBy ? -direction : name === "shape" ? 1 : -1;
    sortedBy = name;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    drawRows();
  }

  const headings = COLUMNS.map(([label, name]) => {
    const button = name && element("button", { onclick: () => sortBy(name, button.parentNode) }, label);
    return element("th", { class: name && name !== "shape" ? "number" : "" }, button || label);
  });
  byId("tree").tHead.append(element("tr", {}, ...headings));
  if (tree.memory) sortBy("memory", headings[2]);
  else sortBy("keys", headings[1]);
}
