// Lesson 2: KEYS against a SCAN loop against keysweep.

import { cardsOf } from "./lesson.js";
import { connectTimed } from "./timed.js";
import { count, duration } from "./units.js";

const [card] = cardsOf("listing");

connectTimed(card, {
  methods: {
    keys: () => "KEYS",
    scan: (run) => (run?.count ? `SCAN COUNT ${count(run.count)}` : "SCAN loop"),
    keysweep: () => "keysweep",
  },
  columns: { Keys: (run) => count(run.found), Took: (run) => duration(run.seconds) },
  given: () => ({ count: Number(card.querySelector("[name=count]").value) }),
});
