// Turns values, durations and terminal output into text for people.

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** The number that a value stands for, also if it is raw JSON. Anything else gives undefined. */
export const toNumber = (value) =>
  JSON.isRawJSON?.(value) ? Number(value.rawJSON) : typeof value === "number" ? value : undefined;

/** Like `asText`, but a fraction is rounded to five digits, or to more if it would then seem whole. */
export function rounded(value) {
  const number = toNumber(value);
  if (number === undefined || !Number.isFinite(number) || Number.isInteger(number)) return asText(value);
  let digits = 5;
  while (Number.isInteger(+number.toPrecision(digits))) digits += 1;
  return `${+number.toPrecision(digits)}`;
}

/** A parameter may be copied into the next run, so a mark says when it has been rounded. */
export function asParameter(value) {
  const [text, number] = [inBrief(value), toNumber(value)];
  return number === undefined || Number(text) === number ? text : `≈${text}`;
}

/** A metric is null if its last report was not a finite number. */
export const asMetric = (value) => (value === null ? "NaN" : rounded(toNumber(value)));

export const isArtifact = (value) =>
  value?.type === "path" &&
  (value.uri === null || typeof value.uri === "string") &&
  typeof value.metadata === "object" &&
  value.metadata !== null;

/** A run's pipeline, stored or not, as the filter by name takes it. */
export const pipelineOf = (run) => (run.pipeline ?? run.revised_from)?.split("@")[0] || run.name;

/** The name that an artifact's file or folder was written under. */
export const nameOf = (artifact) => (artifact.uri ?? "").split("/").at(-1);

/** A value in one line. An artifact is shown by where it came from, or by its name. */
export function inBrief(value) {
  if (!isArtifact(value)) return rounded(value);
  return asText(value.metadata.text ?? value.metadata.python ?? value.source ?? nameOf(value));
}

export const cut = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** Capitalises the first word, unless it looks like part of an id or a path. */
export const sentence = (text) =>
  text.replace(/^[a-z]+\b(?![-/[.:=])/, (word) => word[0].toUpperCase() + word.slice(1));

export function duration(milliseconds) {
  const seconds = Math.max(milliseconds, 0) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${+seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  if (seconds < 172_800) return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
  return `${Math.floor(seconds / 86_400)} days`;
}

export const elapsed = (start, end) => (end ? Date.parse(end) : Date.now()) - Date.parse(start);

export const took = (start, end = /** @type {string | null} */ (null)) => (start ? duration(elapsed(start, end)) : "");

export const briefTime = (at) =>
  new Date(at).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** What a terminal would show of a log: no control codes, and nothing that was overwritten. */
export function withoutTerminalCodes(text) {
  /* eslint-disable no-control-regex */
  const plain = text.replace(/\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g, "");
  const lastDrawn = (line) => line.split("\r").findLast(Boolean) ?? "";
  return plain
    .split("\n")
    .map((line) => withoutErased(lastDrawn(line)))
    .join("\n")
    .replace(/[\x00-\x08\x0b-\x1f\x7f]/g, "");
  /* eslint-enable no-control-regex */
}

/** Keras redraws its progress bar with backspaces. */
function withoutErased(line) {
  return line.includes("\b") ? line.split("\b").reduce((kept, piece) => kept.slice(0, -1) + piece) : line;
}
