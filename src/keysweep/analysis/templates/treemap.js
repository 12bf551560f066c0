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

function box(tag, node, [x, y, width, height], measure, attributes) {
  const place = `left:${x}px;top:${y}px;width:${width}px;height:${height}px`;
  const unit = measure === "keys" ? " keys" : "";
  const label = [element("b", {}, node.shape), element("span", {}, node.text[measure] + unit)];
  const style = `${place};--no-ttl:${100 * node.noTtl}%`;
  return element(tag, { ...attributes, style }, ...(width > 70 && height > 24 ? label : []));
}

function drawTreemap(top, measure, onZoom) {
  const map = byId("treemap");
  const nodes = top.children.length ? top.children : [top];
  const boxes = [];
  for (const [node, place] of squarify(nodes, measure, [0, 0, map.clientWidth, map.clientHeight])) {
    const [x, y, width, height] = place;
    const { keys, memory, noTtl } = node.text;
    const title = `${node.shape}\n${keys} keys, ${memory}, ${noTtl} without a TTL`;
    const isOpen = node.children.length > 0 && width > 70 && height > 50;
    boxes.push(box("button", node, place, measure, {
      class: isOpen ? "box group" : "box",
      title,
      "aria-label": title,
      onclick: () => node !== top && onZoom(node),
    }));
    if (!isOpen) continue;
    const inside = squarify(node.children, measure, [x + 4, y + 24, width - 8, height - 28]);
    for (const [child, its] of inside) boxes.push(box("div", child, its, measure, { class: "box inner" }));
  }
  map.replaceChildren(...boxes);
}
