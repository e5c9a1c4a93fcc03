// Shows JSON as it was sent. Plain parsing would round 64-bit integers and reject NaN.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;

/** A list of plain values stays on one line, and is cut short after `most` of them. */
export function pretty(source, most = Infinity) {
  const tokens = source.match(TOKEN) ?? [];
  const pieces = [];
  let depth = 0;
  const newline = (level) => `\n${"  ".repeat(Math.max(level, 0))}`;
  for (let at = 0; at < tokens.length; at++) {
    const token = tokens[at];
    if (token === "[" && !["{", "["].includes(tokens[at + 1]) && tokens.includes("]", at)) {
      const end = tokens.indexOf("]", at);
      const inner = tokens.slice(at + 1, end);
      if (!inner.includes("{") && !inner.includes("[")) {
        pieces.push(
          inline(
            inner.filter((each) => each !== ","),
            most,
          ),
        );
        at = end;
        continue;
      }
    }
    if (token === "{" && tokens[at + 1] === "}") pieces.push(token + tokens[++at]);
    else if (token === "{" || token === "[") pieces.push(token + newline(++depth));
    else if (token === "}" || token === "]") pieces.push(newline(--depth) + token);
    else if (token === ",") pieces.push(token + newline(depth));
    else pieces.push(token === ":" ? ": " : token);
  }
  return pieces.join("");
}

function inline(values, most) {
  const rest = values.length > most ? `, … ${values.length - most} more` : "";
  return `[${values.slice(0, most).join(", ")}${rest}]`;
}

/** `JSON.parse`, but an integer that a number cannot hold is kept for `JSON.stringify` to show. */
export const parseExactly = (source) =>
  JSON.parse(source, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value,
  );
