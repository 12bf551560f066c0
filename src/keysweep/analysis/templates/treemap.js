// Lays the nodes out in rows along the shorter side, each row as long as that makes it squarer.
function squarify(nodes, measure, [x, y, width, height]) {
  const items = nodes.filter((node) => node[measure] > 0).sort((a, b) => b[measure] - a[measure]);
  const scale = (width * height) / items.reduce((sum, node) => sum + node[measure], 0);
  const area = (at) => items[at][measure] * scale;
  const boxes = [];
  for (let first = 0; first < items.length && area(first) >= 4; ) {
    const side = Math.min(width, height);
    const worst = (sum, last) =>
      Math.max((side / sum) ** 2 * area(first), (sum / side) ** 2 / area(last));
    let [sum, end] = [area(first), first + 1];
    while (end < items.length && worst(sum + area(end), end) <= worst(sum, end - 1)) sum += area(end++);
    const [depth, isColumn] = [sum / side, width >= height];
    for (let along = 0; first < end; first++) {
      const length = area(first) / depth;
      const box = isColumn ? [x, y + along, depth, length] : [x + along, y, length, depth];
      boxes.push([items[first], box]);
      along += length;
    }
    if (isColumn) [x, width] = [x + depth, width - depth];
    else [y, height] = [y + depth, height - depth];
  }
  return boxes;
}

// Its place is in percent, so that the map also fits a printed page.
function box(tag, node, [x, y, width, height], measure, kind) {
  const { clientWidth: across, clientHeight: down } = byId("treemap");
  const place = `left:${(100 * x) / across}%;top:${(100 * y) / down}%;width:${(100 * width) / across}%;height:${(100 * height) / down}%`;
  const noTtl = (measure === "keys" ? node.noTtlKeys : node.noTtlMemory) / node[measure];
  const label = [element("b", {}, node.shape), element("span", {}, node.cells[measure][0] + (measure === "keys" ? " keys" : ""))];
  const lines = width < 56 || height < 24 ? 0 : height < 42 || (kind && width < 200) ? 1 : 2;
  const attributes = { class: `box ${kind || (height > 84 ? "roomy" : "")}`, style: `${place};--no-ttl:${100 * noTtl}%` };
  if (tag === "div") attributes.class += " inner";
  return element(tag, attributes, ...label.slice(0, lines));
}

// A label can be cut short, so the line under the map gives the whole of it.
const pointAt = (node) => byId("pointed").replaceChildren(code(node.shape), ` ${describe(node)}`);

// The map is one stop for the Tab key, however many boxes it has.
function moveAmong(buttons, event) {
  const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
  const next = step && !event.altKey && !event.metaKey && buttons[buttons.indexOf(event.target) + step];
  if (!next) return;
  event.preventDefault();
  [event.target.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
}

function drawTreemap(top, measure, onChoice) {
  const map = byId("treemap");
  const nodes = top.children.length ? top.children : [top];
  const [boxes, buttons] = [document.createDocumentFragment(), []];
  const byPointer = (node) => ({ onclick: () => onChoice(node), onpointerenter: () => pointAt(node) });
  for (const [node, place] of squarify(nodes, measure, [0, 0, map.clientWidth, map.clientHeight])) {
    const [x, y, width, height] = place;
    const isOpen = node.children.length > 0 && width > 70 && height > 50;
    const button = fill(box("button", node, place, measure, isOpen && "group"), {
      "aria-label": `${node.shape}: ${describe(node)}`,
      tabindex: buttons.length ? -1 : 0,
      ...byPointer(node),
      onfocus: () => pointAt(node),
      onkeydown: (event) => moveAmong(buttons, event),
    }, []);
    buttons.push(button);
    boxes.append(button);
    if (!isOpen) continue;
    const inside = squarify(node.children, measure, [x + 4, y + 24, width - 8, height - 28]);
    for (const [child, its] of inside) boxes.append(fill(box("div", child, its, measure), byPointer(child), []));
  }
  map.replaceChildren(boxes);
  byId("pointed").replaceChildren(element("span", { class: "quiet" }, "Point at a box, or choose it, for its full name and figures."));
}
