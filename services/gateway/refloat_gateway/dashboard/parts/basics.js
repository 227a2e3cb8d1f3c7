// The small components that several pages share. Text from users is only ever rendered as text
// nodes, and never as HTML.
import { forBrowser } from "../core/advice.js";
import { connection, download, isUnanswered } from "../core/api.js";
import { briefTime, sentence } from "../core/format.js";
import { useAction } from "../core/hooks.js";
import { changed } from "../core/route.js";
import { html } from "../vendor/libraries.js";

const SOURCE_LINES = 5000;
const MARKS = {
  succeeded: "✓",
  failed: "✕",
  rejected: "✕",
  cancelled: "■",
  stopped: "■",
  skipped: "–",
  running: "●",
  waiting: "◔",
  pending: "○",
  paused: "‖",
};

export const State = ({ state, label = state }) =>
  html`<span class="state ${state}"><span aria-hidden="true">${MARKS[state]}</span> ${label}</span>`;

/**
 * A run's state, or what is more to the point. `halted` says why nothing is running it, if so.
 * @param {{ run: Api["RunSummary"], halted?: string }} props
 */
export function RunState({ run, halted }) {
  if (run.finished_at) return html`<${State} state=${run.state} />`;
  if (halted) return html`<${State} state="paused" label=${halted} />`;
  if (run.cancelling) return html`<${State} state="waiting" label="cancelling" />`;
  return run.approvals > 0
    ? html`<${State} state="waiting" label="needs approval" />`
    : html`<${State} state=${run.state} />`;
}

export const Time = ({ at }) =>
  at &&
  html`<time datetime=${at}>${new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" })}</time>`;

export const BriefTime = ({ at }) =>
  at && html`<time datetime=${at} title=${new Date(at).toLocaleString()}>${briefTime(at)}</time>`;

/** A time as the clocks of its own zone show it, which is how its schedule was written. */
export function ZonedTime({ at }) {
  const text = new Date(`${at.slice(0, 19)}Z`).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "medium",
    timeZone: "UTC",
  });
  return html`<time datetime=${at} title="${new Date(at).toLocaleString()} in your time zone">${text}</time>`;
}

/** @param {{ git: Api["Git"] }} props */
export const Commit = ({ git }) =>
  html`<span title=${git.commit}>commit <code>${git.commit.slice(0, 8)}</code>${!git.clean && html` <span class="tag waiting">with changes</span>`}</span>`;

/** A message from a service, in which backticks mark code. */
export const Prose = ({ text }) =>
  forBrowser(text)
    .split(/`([^`\n]+)`/)
    .map((piece, n) => (n % 2 ? html`<code>${piece}</code>` : piece));

export const ExternalLink = ({ href, children }) =>
  html`<a href=${href} target="_blank" rel="noopener noreferrer">${children ?? href}</a>`;

/** Text in which each web address is a link, such as the one that MLflow prints for its run. */
export const Linked = ({ text }) =>
  text.split(/(https?:\/\/[^\s<>"'`]*[^\s<>"'`.,;:!?)\]}])/, 2001).map((piece, n, pieces) => {
    if (n === 2000) return text.slice(pieces.slice(0, n).join("").length);
    return n % 2 ? html`<${ExternalLink} href=${piece} />` : piece;
  });

/** @param {{ problems: Api["Problem"][], onPick?: (line: number) => void }} props */
export const Problems = ({ problems, onPick }) => html`<ul class="problems">
  ${problems.map(({ file, line, path, message, fix }) => {
    const place = [file, line && `line ${line}`].filter(Boolean).join(", ");
    const isPickable = onPick && line && !file;
    return html`<li>
      ${isPickable ? html`<button type="button" class="link" onClick=${() => onPick(line)}>${place}</button>` : html`<b>${place}</b>`}
      ${" "}<code>${path}</code>
      <div><${Prose} text=${message} /></div>
      ${fix && html`<div class="muted"><${Prose} text=${fix} /></div>`}
    </li>`;
  })}
</ul>`;

/** @param {{ error?: Trouble }} props */
export const Fault = ({ error }) =>
  error &&
  html`<div class="banner failed" role="alert">
    <${Prose} text=${sentence(error.message)} />${Boolean(error.problems?.length) && html`<${Problems} problems=${error.problems} />`}
  </div>`;

/** The failure to load a part of a page. If the whole gateway is silent, the app says so once. */
export const LoadFault = ({ error }) =>
  error && !(connection.isLost && isUnanswered(error)) && html`<${Fault} error=${error} />`;

/** What stands in the place of something until it has come. */
export const Loading = ({ error }) =>
  error ? html`<${LoadFault} error=${error} />` : html`<p class="muted">Loading…</p>`;

export const Empty = ({ children }) => html`<p class="card empty">${children}</p>`;

export function Download({ path, name, children = "Download" }) {
  const [act, { busy, error }] = useAction(path);
  return html`<button type="button" aria-label=${name && `Download ${name}`} aria-busy=${busy} onClick=${act(() => download(path))}>${children}</button>
    <${Fault} error=${error} />`;
}

export function SourceText({ text, faulty = new Set() }) {
  const lines = text?.trimEnd().split("\n") ?? [];
  return html`<ol class="card source" tabindex="0" aria-label="Source">${lines.slice(0, SOURCE_LINES).map((line, n) => html`<li class=${faulty.has(n + 1) ? "faulty" : ""}>${line}</li>`)}</ol>
    ${lines.length > SOURCE_LINES && html`<p class="muted">These are the first ${SOURCE_LINES.toLocaleString()} of its ${lines.length.toLocaleString()} lines.</p>`}`;
}

export const Tabs = ({ label, names, chosen, linkTo }) =>
  html`<nav class="tabs" aria-label=${label}>${names.map((name) => html`<a key=${name} href=${linkTo(name)} aria-current=${name === chosen}>${sentence(name)}</a>`)}</nav>`;

export const StateFilter = ({ states, chosen = "", reset }) => html`<nav class="chips" aria-label="Filter by state">
  ${["", ...states].map((state) => html`<a href=${changed({ state, ...reset })} aria-current=${chosen === state}>${state || "all"}</a>`)}
</nav>`;

export function Pager({ offset, size, total }) {
  if (total <= size && !offset) return null;
  const end = Math.min(offset + size, total);
  return html`<nav class="pager" aria-label="Pages">
    <span class="muted">${Math.min(offset + 1, end).toLocaleString()}–${end.toLocaleString()} of ${total.toLocaleString()}</span>
    ${offset > 0 && html`<a class="button" href=${changed({ offset: Math.max(offset - size, 0) || null })}>Previous</a>`}
    ${end < total && html`<a class="button" href=${changed({ offset: end })}>Next</a>`}
  </nav>`;
}
