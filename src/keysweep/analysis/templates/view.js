// What the reader is looking at is kept in the address, so Back works and a view can be linked.
// It is { shape, filter, by }, and an empty field has its default.
function readView() {
  const fields = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(["shape", "filter", "by"].map((name) => [name, fields.get(name) ?? ""]));
}

function addressOf(changes) {
  const fields = Object.entries({ ...readView(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(fields)}`;
}

// The nodes from this one down to the one with that shape, or null.
function pathTo(node, shape) {
  if (node.shape === shape) return [node];
  for (const child of node.children) {
    const path = pathTo(child, shape);
    if (path) return [node, ...path];
  }
  return null;
}

const leavesOf = (node) => (node.children.length ? node.children.flatMap(leavesOf) : [node]);

function groupOf(tree, children) {
  const sum = (valueOf) => children.reduce((total, child) => total + valueOf(child), 0);
  const [keys, memory] = [sum((child) => child.keys), sum((child) => child.memory)];
  return {
    children,
    keys,
    memory,
    noTtlKeys: sum((child) => child.noTtlKeys),
    noTtlMemory: sum((child) => child.noTtlMemory),
    ttls: tree.ttls.map(([bin], at) => [bin, sum((child) => child.ttls[at][1])]),
  };
}

// These two write a number as keysweep does on the terminal.
function size(bytes) {
  const [power, unit] = [[12, "TB"], [9, "GB"], [6, "MB"], [3, "kB"]].find(([power]) => bytes >= 0.9995 * 10 ** power) ?? [0, "B"];
  return `${Number((bytes / 10 ** power).toPrecision(3))} ${unit}`;
}

function percent(part, total) {
  const share = total ? (100 * part) / total : 0;
  return share > 0 && share < 1 ? "<1%" : share > 99 && share < 100 ? ">99%" : `${Math.round(share)}%`;
}

const about = audit.isExact ? "" : "~";
const count = (keys) => about + plural(about ? Number(keys.toPrecision(3)) : keys, "key");

function describe({ keys, memory, noTtlKeys, noTtlMemory }) {
  const ofKeys = `${about}${percent(noTtlKeys, keys)} of the keys`;
  if (!memory) return `${count(keys)}. No TTL: ${ofKeys}.`;
  return `${count(keys)} in ${about}${size(memory)}. No TTL: ${about}${percent(noTtlMemory, memory)} of the memory, ${ofKeys}.`;
}
