// Says what a change to a stored pipeline has done, even if the change leads to another page.
import { Problems } from "./parts.js";
import { go, link } from "./route.js";
import { html, useState } from "./vendor/libraries.js";

const waiting = new Map();

export const noticeOf = (answer, text) => ({ text, notes: answer?.notes ?? [] });

export function goWithNotice(path, notice) {
  waiting.set(path, notice);
  go(link(path));
}

// Like useState. It begins with the notice that was left for the page at `path`, if there is one.
export const useNotice = (path) => useState(() => {
  const notice = waiting.get(path);
  waiting.delete(path);
  return notice;
});

export const Notice = ({ notice }) =>
  notice && html`<div class="banner succeeded" role="status">${notice.text}${notice.notes.length > 0 && html`<${Problems} problems=${notice.notes} />`}</div>`;
