// Numbers and shapes, as people read them.

const WHOLE = new Intl.NumberFormat("en");
const ROUNDED = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const BRIEF = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 2 });

export const NOTHING = "–";

export function number(value) {
  if (typeof value !== "number") return value == null ? NOTHING : text(value);
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e15) return WHOLE.format(value);
  return size < 1e-3 || size >= 1e7 ? value.toExponential(2) : ROUNDED.format(value);
}

function scaled(value, step, units) {
  let index = 0;
  for (; value >= 999.5 && index < units.length - 1; index++) value /= step;
  return `${BRIEF.format(value)} ${units[index]}`;
}

export const brief = (value) => BRIEF.format(value);
export const percent = (share) => (share == null ? NOTHING : PERCENT.format(share));
export const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const duration = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const shape = (sizes) => (sizes ? `[${sizes.join(", ")}]` : "any shape");
export const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const words = (name) => name.replaceAll("_", " ");
export const sentence = (phrase) => phrase.charAt(0).toUpperCase() + phrase.slice(1);

export const engineName = (engine) =>
  engine ? `${engine.runtime} · ${engine.device} · ${engine.precision}` : NOTHING;

export const moment = (iso) =>
  new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
