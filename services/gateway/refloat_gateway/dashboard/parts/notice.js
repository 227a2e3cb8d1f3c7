// Says what a change to a stored pipeline has done, even if the change leads to another page.
import { go, link } from "../core/route.js";
import { html, useEffect, useState } from "../vendor/libraries.js";
import { Problems } from "./basics.js";

const SHOWN_MS = 15_000;

/** @typedef {{ text: string, notes: Api["Problem"][] }} Said */

/** @type {Map<string, Said>} */
const waiting = new Map();

export const noticeOf = (answer, text) => ({ text, notes: answer?.notes ?? [] });

export function goWithNotice(path, notice) {
  waiting.set(path, notice);
  go(link(path));
}

/**
 * Like useState. It begins with the notice that was left for the page at `path`, if there is one.
 * A notice may soon be untrue, so it goes by itself, unless it has notes to be read.
 */
export function useNotice(path) {
  const [notice, setNotice] = useState(waiting.get(path));
  useEffect(() => {
    waiting.delete(path);
    const timer = notice?.notes.length === 0 ? setTimeout(() => setNotice(undefined), SHOWN_MS) : undefined;
    return () => clearTimeout(timer);
  }, [notice]);
  return /** @type {const} */ ([notice, setNotice]);
}

/** @param {{ notice?: Said, onClose: () => void }} props */
export const Notice = ({ notice, onClose }) =>
  notice &&
  html`<div class="banner succeeded closable" role="status">
    <div>${notice.text}${notice.notes.length > 0 && html`<${Problems} problems=${notice.notes} />`}</div>
    <button class="link" aria-label="Dismiss" onClick=${onClose}>✕</button>
  </div>`;
