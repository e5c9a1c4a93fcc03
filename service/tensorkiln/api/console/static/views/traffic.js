// Request rate, latency and failures over the last minute, from the server's counters.

import { HISTORY_MS, traffic } from "../feeds.js";
import { fill, h, svg } from "../lib/dom.js";
import { brief, duration, NOTHING, number } from "../lib/format.js";
import { figure } from "../lib/widgets.js";

const [WIDTH, HEIGHT] = [240, 40];

/** Figures for the versions that `selects` picks. */
export function trafficFigures(selects, signal) {
  const figures = h(".figures");
  traffic.watch(({ value, error }) => fill(figures, draw(error ? [] : value, selects)), signal);
  return figures;
}

function draw(samples, selects) {
  const totals = samples.map((sample) => total(sample, selects));
  const steps = totals.slice(1).map((now, index) => step(totals[index], now));
  const [last, all] = [steps.at(-1), totals.at(-1)];
  const chart = (label, key, show, caption) => {
    const value = last?.[key] == null ? NOTHING : show(last[key]);
    return figure(label, value, h("small", caption), sparkline(steps, key));
  };
  const mean = all?.served
    ? `${duration(all.seconds / all.served)} over all requests`
    : "no requests yet";
  return [
    chart("Requests per second", "rate", brief, `${number(all?.served)} answered in all`),
    chart("Mean latency", "latency", duration, mean),
    chart("Failures per second", "failures", brief, `${number(all?.failed)} in all`),
  ];
}

function total({ time, counters }, selects) {
  const sum = { time, served: 0, failed: 0, seconds: 0 };
  for (const version of counters.filter(selects)) {
    const { success, fail } = version.inference_stats;
    sum.served += success.count;
    sum.failed += fail.count;
    sum.seconds += success.ns / 1e9;
  }
  return sum;
}

function step(before, now) {
  const [served, failed] = [now.served - before.served, now.failed - before.failed];
  // Counters go back when the server restarts or a model is deleted.
  if (served < 0 || failed < 0) return { time: now.time };
  const elapsed = (now.time - before.time) / 1000;
  const latency = served ? (now.seconds - before.seconds) / served : null;
  return { time: now.time, rate: served / elapsed, failures: failed / elapsed, latency };
}

function sparkline(steps, key) {
  const top = Math.max(...steps.map((each) => each[key] ?? 0)) || 1;
  const x = ({ time }) => WIDTH * (1 - (steps.at(-1).time - time) / HISTORY_MS);
  const y = (each) => HEIGHT - 1 - ((HEIGHT - 4) * (each[key] ?? 0)) / top;
  const points = steps.map((each) => `${x(each)},${y(each)}`).join(" ");
  return svg(
    "svg.sparkline",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
      "data-series": key,
    },
    steps.length > 0 &&
      svg("polygon", { points: `${x(steps[0])},${HEIGHT} ${points} ${WIDTH},${HEIGHT}` }),
    svg("polyline", { points }),
  );
}
