// What is unusual about how a version is served. It is shown above every tab.

import { h } from "../lib/dom.js";
import { moment, sentence } from "../lib/format.js";
import { notice } from "../lib/widgets.js";

export const notices = ({ engine, notes }) => [
  // A model on its own framework always runs in a child, which is no news.
  engine?.confined && !engine.fallback_reason && confinement(engine),
  notes.map((text) => notice(h("p", sentence(text)))),
];

const confinement = ({ confined_reason: reason, confined_until: until }) =>
  notice(
    h("b", "This version was moved to a confined child, where it answers more slowly"),
    h("p", sentence(reason)),
    until && h("p", `It returns to the API process at ${moment(until)}, unless it crashes again.`),
  );
