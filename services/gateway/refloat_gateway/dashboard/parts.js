// The small components and formatting functions that several pages share. Text from users is only
// ever rendered as text nodes, and never as HTML.
import { useAction } from "./api.js";
import { changed } from "./route.js";
import { html, useEffect, useRef } from "./vendor/libraries.js";

const MARKS = { succeeded: "✓", failed: "✕", rejected: "✕", cancelled: "■", stopped: "■", skipped: "–", running: "●", waiting: "◔", pending: "○", paused: "‖" };

export const stateOf = (node) => (node.trial?.state === "stopped" ? "stopped" : node.state);

export const State = ({ state, label }) =>
  html`<span class="state ${state}"><span aria-hidden="true">${MARKS[state]}</span> ${label ?? state}</span>`;

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export const asNumber = (value) => (typeof value === "number" && !Number.isInteger(value) ? `${+value.toPrecision(5)}` : asText(value));

// Capitalises the first word, unless it looks like part of an id or a path.
export const sentence = (text) => text.replace(/^[a-z]+\b(?![-/[.:=])/, (word) => word[0].toUpperCase() + word.slice(1));

export function duration(milliseconds) {
  const seconds = Math.max(milliseconds, 0) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${+seconds.toFixed(1)} s`;
  const [large, small, units] = seconds < 3600 ? [60, 1, ["min", "s"]] : [3600, 60, ["h", "min"]];
  return `${Math.floor(seconds / large)} ${units[0]} ${Math.floor((seconds % large) / small)} ${units[1]}`;
}

export const took = (start, end) => (start ? duration((end ? new Date(end) : Date.now()) - new Date(start)) : "");

export const Time = ({ at }) =>
  at && html`<time datetime=${at}>${new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" })}</time>`;

// A time as the clocks of its own zone show it, which is how its schedule was written.
export const ZonedTime = ({ at }) =>
  html`<time datetime=${at} title="${new Date(at).toLocaleString()} in your time zone">${new Date(`${at.slice(0, 19)}Z`).toLocaleString([], { dateStyle: "medium", timeStyle: "medium", timeZone: "UTC" })}</time>`;

const briefTime = (at) => new Date(at).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

export function remark(node) {
  if (node.waits_for === "sleep") return `until ${briefTime(node.until)}`;
  if (node.waits_for) return node.waits_for === "pool" ? "for a pool" : "for approval";
  const tries = node.attempts.length > 1 && `${node.attempts.length} attempts`;
  const last = node.attempts.at(-1);
  const origin = node.cached_from ? "cached" : node.kept && "kept";
  return [origin || (last && took(last.started_at, last.finished_at)), tries, node.tolerated && "allowed"].filter(Boolean).join(" · ");
}

export const Problems = ({ problems, onPick }) => html`
  <ul class="problems">
    ${problems.map((each) => {
      const place = [each.file, each.line && `line ${each.line}`].filter(Boolean).join(", ");
      const pickable = onPick && each.line && !each.file;
      return html`<li>
        ${pickable ? html`<button type="button" class="link" onClick=${() => onPick(each.line)}>${place}</button>` : html`<b>${place}</b>`}
        ${" "}<code>${each.path}</code>
        <div>${each.message}</div>
        ${each.fix && html`<div class="muted">${each.fix}</div>`}
      </li>`;
    })}
  </ul>`;

export const Fault = ({ error }) =>
  error && html`<div class="banner failed" role="alert">${sentence(error.message)}${error.problems?.length > 0 && html`<${Problems} problems=${error.problems} />`}</div>`;

export const SourceText = ({ text, faulty = new Set() }) =>
  html`<ol class="card source" tabindex="0">${text?.trimEnd().split("\n", 5000).map((line, n) => html`<li class=${faulty.has(n + 1) ? "faulty" : ""}>${line}</li>`)}</ol>`;

// The label and the input of one line of text, for a grid of the class `fields`.
export const TextField = ({ id, label, onText, ...more }) =>
  html`<label for=${id}>${label}</label><input id=${id} autocomplete="off" ...${more} onInput=${(event) => onText(event.target.value)} />`;

export function Filter({ states, chosen, reset }) {
  return html`<nav class="chips" aria-label="Filter by state">
    ${["", ...states].map((state) => html`<a href=${changed({ state, ...reset })} aria-current=${(chosen ?? "") === state}>${state || "all"}</a>`)}
  </nav>`;
}

export function Pager({ offset, size, total }) {
  if (total <= size && !offset) return null;
  const end = Math.min(offset + size, total);
  return html`<nav class="pager" aria-label="Pages">
    <span class="muted">${(offset + 1).toLocaleString()}–${end.toLocaleString()} of ${total.toLocaleString()}</span>
    ${offset > 0 && html`<a class="button" href=${changed({ offset: Math.max(offset - size, 0) || null })}>Previous</a>`}
    ${end < total && html`<a class="button" href=${changed({ offset: end })}>Next</a>`}
  </nav>`;
}

export function Dialog({ title, onClose, children }) {
  const element = useRef();
  useEffect(() => element.current.showModal(), []);
  return html`<dialog ref=${element} onClose=${onClose} aria-label=${title}><h2>${title}</h2>${children}</dialog>`;
}

export function Confirm({ title, text, work, onClose }) {
  const [act, { busy, error }] = useAction();
  return html`<${Dialog} title=${title} onClose=${onClose}>
    <p>${text}</p><${Fault} error=${error} />
    <div class="actions">
      <button onClick=${onClose}>Back</button>
      <button class="danger" disabled=${busy} onClick=${act(() => work().then(onClose))}>${title}</button>
    </div>
  <//>`;
}
