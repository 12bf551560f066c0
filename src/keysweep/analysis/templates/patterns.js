// Which shapes a Redis pattern selects. The page holds no ids, so for each shape the answer is
// "all" of its keys, "none", or "some": it depends on the ids. Text has a character for each byte.
const BYTES = Array.from({ length: 256 }, (_, byte) => String.fromCharCode(byte));
const HEX = "0-9a-fA-F";
const MAX_STATES = 500; // a pattern such as *1???????????? has thousands
// What can stand for a placeholder, as steps of [characters, whether they can repeat or be missing].
const layout = (text, digit) => [...text].map((char) => [char === "#" ? digit : char]);
const several = (characters) => [[characters], [characters, true]];
const STEPS = {
  "<int>": several("0-9"),
  "<hex>": several(HEX),
  "<uuid>": layout("########-####-####-####-############", HEX),
  "<mac>": layout("##:##:##:##:##:##", HEX),
  "<date>": layout("####-##-##", "0-9"),
  "<ip>": several(`${HEX}.:`),
  "<email>": [...several("\\w.+-"), ["@%"], ...several("\\w.-")],
  "<url>": several("^"),
  "<json>": several("^"),
  "<id>": [[audit.separator.length > 1 ? "^" : `^\\x${audit.separator.charCodeAt().toString(16).padStart(2, 0)}`, true]],
  "\xac\xed\x00\x05t??": layout("\xac\xed\x00\x05t##", "^"), // Java's header, and a length
};
const PIECE = new RegExp(`${Object.keys(STEPS).join("|").replaceAll("?", "\\?")}|.`, "gs");

// The bytes that each position accepts, or null for a star. It refuses what keys/glob.py refuses.
function tokensOf(pattern) {
  const text = Array.from(new TextEncoder().encode(pattern), (byte) => BYTES[byte]).join("");
  return text.match(/\*+|\[\^?(?:\\.|[^\]]-.|[^\]])*\]?|\\?./gs).map((token) => {
    if (token[0] === "*") return null;
    if (token[0] !== "[") return token === "?" ? BYTES : [token.at(-1)];
    if (token[1] === "!") throw new SyntaxError("[!...] does not negate in Redis; write [^...]");
    const members = token.slice(token[1] === "^" ? 2 : 1).match(/\\.|[^\]]-.|./gs) ?? [];
    if (members.pop() !== "]") throw new SyntaxError("a [ is never closed; write \\[ for a literal one");
    const ranges = members.map((each) => (each.length === 3 ? [each[0], each[2]].sort() : [each.at(-1), each.at(-1)]));
    return BYTES.filter((byte) => ranges.some(([low, high]) => low <= byte && byte <= high) !== (token[1] === "^"));
  });
}

// Follows every key that a shape can have through the pattern. A state has a bit for each position
// in the pattern that the key's bytes so far can lead to.
function matcher(pattern) {
  const tokens = tokensOf(pattern);
  const bits = (test) => tokens.reduce((mask, token, at) => (test(token) ? mask | (1n << BigInt(at)) : mask), 0n);
  const stars = bits((token) => !token);
  const masks = Object.fromEntries(BYTES.map((byte) => [byte, bits((token) => token?.includes(byte))]));
  const pastStars = (state) => state | ((state & stars) << 1n);
  const next = (state, mask) => pastStars(((state & mask) << 1n) | (state & stars));
  const known = new Map();

  function follow(states, [characters, repeats]) {
    if (!known.has(characters)) {
      const accepts = new RegExp(`[${characters}]`);
      known.set(characters, new Set(BYTES.filter((byte) => accepts.test(byte)).map((byte) => masks[byte])));
    }
    const reached = new Set(repeats ? states : []);
    for (const state of repeats ? reached : states) {
      for (const mask of known.get(characters)) reached.add(next(state, mask));
      if (reached.size > MAX_STATES) return null;
    }
    return reached;
  }

  return ({ bytes }) => {
    const pieces = bytes.match(PIECE) ?? [];
    const lastSegment = bytes.split(audit.separator).length >= audit.maxSegments ? pieces.lastIndexOf(audit.separator) : Infinity;
    let states = new Set([pastStars(1n)]);
    for (const [at, piece] of pieces.entries()) {
      const steps = piece === "<id>" && at > lastSegment ? [["^", true]] : STEPS[piece]; // it holds the key's rest
      if (steps) states = steps.reduce((states, step) => states && follow(states, step), states);
      else states = new Set([...states].map((state) => next(state, masks[piece])));
      if (!states) return "some";
    }
    const matched = [...states].filter((state) => state >> BigInt(tokens.length)).length;
    return matched === states.size ? "all" : matched ? "some" : "none";
  };
}

// A group of the shapes that match as a whole. If there is none, it has those that may match.
function matching(tree, pattern) {
  const found = { all: [], some: [], none: [], problem: null };
  try {
    const judge = matcher(pattern);
    for (const leaf of leavesOf(tree)) found[judge(leaf)].push(leaf);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    found.problem = error.message;
  }
  return { ...groupOf(tree, found.all.length ? found.all : found.some), shape: pattern, found };
}
