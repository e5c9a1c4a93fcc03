// What the compiler did, how long it took, and the evidence that the engine is right.

import { h } from "../lib/dom.js";
import { bytes, count, duration, NOTHING, number, percent, sentence } from "../lib/format.js";
import { badge, bar, card, code, empty, facts, figure, note, table } from "../lib/widgets.js";
import { STAGES } from "./progress.js";

export function reportTab({ report, engine, options }) {
  if (!report)
    return h(".card", empty("There is no report", "The compile ended before it wrote one."));
  const { stages, passes, verification, candidates, profile } = report;
  const seconds = stages.reduce((sum, stage) => sum + stage.seconds, 0);
  return h(
    ".stack",
    h(
      ".figures",
      figure(
        "Compile time",
        duration(seconds),
        h("small", engine?.cached ? "when it was first built" : count(stages.length, "stage")),
      ),
      passes.length > 0 &&
        figure(
          "Ops",
          change(passes[0].nodes_before, passes.at(-1).nodes_after),
          h("small", "before and after optimization"),
        ),
      verification && errorFigure(verification),
      verification?.agreement != null &&
        figure("Top-1 agreement", percent(verification.agreement), h("small", "with the original")),
      engine && figure("Batching", engine.batching ? "On" : "Off"),
    ),
    candidates.length > 0 && candidatesCard(candidates, options.tolerance),
    h(".columns", stagesCard(stages, seconds), checksCard(report, engine)),
    passes.length > 0 && card("Passes", passes.map(passView)),
    profile && profileCard(profile),
  );
}

const change = (before, after) => `${number(before)} → ${number(after)}`;

function errorFigure({ error, cases, skipped }) {
  if (skipped) return figure("Error", "Not verified");
  return figure("Error", number(error), h("small", `the worst of ${count(cases, "case")}`));
}

function stagesCard(stages, total) {
  const columns = {
    Stage: ({ name }) => h("span", { title: STAGES[name] }, name),
    Share: ({ seconds }) => bar(seconds / total),
    "#Time": ({ seconds }) => duration(seconds),
  };
  return card("Stages", table(columns, stages));
}

const checksCard = ({ verification, confinement, training_bytes_dropped: dropped }, engine) =>
  card(
    "Checks",
    facts([
      [
        "Compared with",
        verification &&
          !verification.skipped &&
          `The upload itself (${verification.reference}), on ${verification.inputs} inputs`,
      ],
      ["Not verified", verification?.skipped && sentence(verification.skipped)],
      ["Not compiled", engine?.fallback_reason && sentence(engine.fallback_reason)],
      ["Batching", engine && sentence(engine.batching_reason)],
      ["Training state", dropped > 0 && `${bytes(dropped)} left out of the engine`],
      ["Confinement", confinement.join(", ") || "None"],
    ]),
  );

const chips = (labels) =>
  labels.length > 0 &&
  h(
    ".ops",
    labels.map((label) => badge(label, "plain")),
  );
const tally = (ops) => chips(Object.entries(ops).map(([op, n]) => `${op} ×${n}`));
const fusion = ({ ops, into, count: n }) => `${ops.join(" + ")} → ${into} ×${n}`;

const passView = ({ name, nodes_before: before, nodes_after: after, removed, added, fused }) =>
  h(
    "section.pass",
    h(".row", h("h3", name), h("small", `${change(before, after)} ops`)),
    facts([
      ["Fused", chips(fused.map(fusion))],
      ["Removed", tally(removed)],
      ["Added", tally(added)],
    ]),
  );

const PROFILE_COLUMNS = {
  Op: ({ op }) => code(op),
  Provider: ({ provider }) => provider,
  "#Calls": ({ calls }) => number(calls),
  Share: ({ share }) => bar(share),
  "#%": ({ share }) => (100 * share).toFixed(1),
  "#Time": ({ seconds }) => duration(seconds),
};

const profileCard = ({ inputs, seconds, ops }) =>
  card(
    "Time per op type",
    note(`A profiled run on ${inputs}: ${duration(seconds)}.`),
    table(PROFILE_COLUMNS, ops),
  );

function candidatesCard(candidates, tolerance) {
  const fastest = Math.max(...candidates.map((each) => each.items_per_second ?? 0));
  const known = (key) => candidates.some((each) => each[key] != null);
  const columns = {
    Engine: ({ name, runtime, precision }) => [name, h("small.line", `${runtime} · ${precision}`)],
    Speed: (each) => each.items_per_second && bar(each.items_per_second / fastest),
    "#Items/s": (each) => number(each.items_per_second),
    ...(known("latency_ms") && {
      "#Latency": ({ latency_ms: ms }) => (ms ? duration(ms / 1000) : NOTHING),
    }),
    "#Error": ({ error }) => number(error),
    ...(known("agreement") && {
      "#Top-1 agreement": ({ agreement }) => percent(agreement),
    }),
    Outcome: ({ chosen, rejected }) =>
      chosen ? badge("chosen", "ready") : sentence(rejected ?? "not chosen"),
  };
  const rule = tolerance
    ? `The upload accepts an error of ${number(tolerance)} in exchange for speed.`
    : "Precision is never lowered unless an upload gives a tolerance and samples.";
  return card("Engines tried", note(rule), h(".candidates", table(columns, candidates)));
}
