// What the console keeps up to date: the models and their traffic.

import { json } from "./lib/api.js";
import { Feed } from "./lib/feed.js";

export const HISTORY_MS = 60_000;

export const isSettled = ({ state }) => state === "ready" || state === "failed";

export const newest = ({ versions }) =>
  versions.reduce((a, b) => (Number(a.version) > Number(b.version) ? a : b));

async function readModels() {
  const all = [];
  for (let after = ""; after !== null;) {
    const page = await json(`v2/models?${new URLSearchParams({ after, limit: 1000 })}`);
    all.push(...page.models.filter(({ versions }) => versions.length));
    after = page.next;
  }
  return all;
}

export const catalog = new Feed(readModels, (models) =>
  models?.some((model) => !isSettled(newest(model))) ? 700 : 3000,
);

export const listed = (name) => catalog.value?.find((model) => model.name === name);

async function readCounters(samples = []) {
  const { model_stats: counters } = await json("v2/models/stats");
  const time = performance.now();
  const kept = samples.filter((old) => old.time > time - HISTORY_MS);
  return [...kept, { time, counters }];
}

export const traffic = new Feed(readCounters, () => 1000);
