// Reads the files that the user has chosen. Each is read once, so the bytes that were checked are
// the bytes that run.

const MAX_BYTES = 16 * 2 ** 20;

const contentOf = async (file) => new Uint8Array(await file.arrayBuffer());

/** @typedef {{ name: string, file?: File, bytes?: Uint8Array, text?: string, fault?: string }} Chosen */

/** @returns {Promise<Chosen>} It has a `fault` if the file cannot be used, and otherwise its `bytes`. */
export async function choose(file) {
  const { name } = file;
  if (file.size > MAX_BYTES) return { name, fault: `The file ${name} is larger than 16 MiB.` };
  return contentOf(file).then(
    (bytes) => ({ name, file, bytes }),
    () => ({ name, fault: `The file ${name} cannot be read. Choose it again.` }),
  );
}

/** @returns {Promise<Chosen>} It is that of `choose`, with the `text` of the file. */
export async function choosePipeline(file) {
  const { name } = file;
  if (/\.(py|zip|tar\.gz|tgz)$/.test(name))
    return { name, fault: `Submit ${name} with \`refloat run\`, or choose the YAML that it compiles to.` };
  const chosen = await choose(file);
  if (!chosen.bytes) return chosen;
  try {
    const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[chosen.bytes[0]] ?? "utf-8";
    return { ...chosen, text: new TextDecoder(encoding, { fatal: true }).decode(chosen.bytes) };
  } catch {
    return { name, fault: `The file ${name} is not text. Save it as UTF-8, and choose it again.` };
  }
}

// Some browsers refuse to read a file that has changed since it was chosen, and others give the new
// bytes. So both a failure and a difference count as a change.
export async function hasChanged(chosen) {
  const { file, bytes } = chosen;
  const now = await contentOf(file).catch(() => null);
  if (now === null || now.length !== bytes.length) return true;
  for (let n = 0; n < now.length; n++) if (now[n] !== bytes[n]) return true;
  return false;
}

export const asChanged = ({ name }) => ({
  name,
  fault: `The file ${name} has changed on disk since you chose it. Choose it again.`,
});

// It works in pieces, because a function can take only so many arguments.
export function base64(bytes) {
  const pieces = [];
  for (let start = 0; start < bytes.length; start += 8192)
    pieces.push(String.fromCharCode(...bytes.subarray(start, start + 8192)));
  return btoa(pieces.join(""));
}
