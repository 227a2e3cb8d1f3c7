// Preserves carriage returns in text that is edited in a <textarea>, which turns them all into LF.

export const asShown = (text) => text.replace(/\r\n?/g, "\n");

// Applies the user's edit to the original `text`, given that the textarea now holds `shown`. Line
// breaks outside the edit stay as they were, and a new one is CR LF only if all the others are.
export function edited(text, shown) {
  const before = asShown(text);
  if (before === text) return shown;
  const shortest = Math.min(before.length, shown.length);
  let [start, end] = [0, 0];
  while (start < shortest && before[start] === shown[start]) start++;
  while (end < shortest - start && before.at(-1 - end) === shown.at(-1 - end)) end++;
  const units = text.match(/\r\n|[^]/g);
  const lineBreak = /[\r\n]/.test(text.replaceAll("\r\n", "")) ? "\n" : "\r\n";
  const inserted = shown.slice(start, shown.length - end).replaceAll("\n", lineBreak);
  const result = units.slice(0, start).join("") + inserted + units.slice(units.length - end).join("");
  // If the edit put a lone CR before an LF, two line breaks would merge. Then use `shown` as it is.
  return asShown(result) === shown ? result : shown;
}
