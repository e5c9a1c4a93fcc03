// Shows JSON as it was sent. Plain parsing would round 64-bit integers and reject NaN.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
const BRACKETS = new Set("[]{}");

/** A list of plain values stays on one line, and is cut short after `most` of them. */
export function pretty(source, most = Infinity) {
  const tokens = source.match(TOKEN) ?? [];
  const pieces = [];
  let depth = 0;
  const newline = (level) => `\n${"  ".repeat(Math.max(level, 0))}`;
  for (let at = 0; at < tokens.length; at++) {
    const token = tokens[at];
    const end = token === "[" ? endOfPlainList(tokens, at) : undefined;
    if (end) {
      pieces.push(inline(tokens.slice(at + 1, end), most));
      at = end;
    } else if (token === "{" && tokens[at + 1] === "}") pieces.push(token + tokens[++at]);
    else if (token === "{" || token === "[") pieces.push(token + newline(++depth));
    else if (token === "}" || token === "]") pieces.push(newline(--depth) + token);
    else if (token === ",") pieces.push(token + newline(depth));
    else pieces.push(token === ":" ? ": " : token);
  }
  return pieces.join("");
}

/** Where the list that opens at `start` closes, unless it holds a list or an object. */
function endOfPlainList(tokens, start) {
  let at = start + 1;
  while (at < tokens.length && !BRACKETS.has(tokens[at])) at++;
  return tokens[at] === "]" ? at : undefined;
}

function inline(tokens, most) {
  const values = tokens.filter((token) => token !== ",");
  const rest = values.length > most ? `, … ${values.length - most} more` : "";
  return `[${values.slice(0, most).join(", ")}${rest}]`;
}

/** `JSON.parse`, but an integer that a number cannot hold is kept for `JSON.stringify` to show. */
export const parseExactly = (source) =>
  JSON.parse(source, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value,
  );
