// What the pages show of triggers and their firings.
import { sentence } from "../core/format.js";
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { runLink, versionLink } from "../core/route.js";
import { hasRole } from "../core/session.js";
import { Prose, State, Time, ZonedTime } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";

export function NothingFires() {
  const { data } = useData(paths.whyNothingFires(), useClock(5000));
  return data?.map(
    (text) =>
      html`<p class="banner waiting" role="alert"><b>Nothing is firing the triggers.</b> <${Prose} text=${sentence(text)} /></p>`,
  );
}

// What made a trigger due. `of` is a firing, or a run's `trigger`.
export function Occasion({ of: { kind, source, backfill } }) {
  if (kind === "run") return html`the end of <a href=${runLink(source)}>${source}</a>`;
  if (kind === "event") return `the event ${source}`;
  if (kind === "files") return source ? `the file ${source}` : "the look for files";
  return backfill ? "a backfill" : "the schedule";
}

// A firing that started a run shows that run's state, for as long as the run exists.
/** @param {{ firing: Api["Firing"] }} props */
export function Outcome({ firing: { state, run_state } }) {
  if (run_state) return html`<${State} state=${run_state} />`;
  if (state === "failed") return html`<${State} state="failed" label="could not start" />`;
  return html`<${State} state=${state === "skipped" ? state : "pending"} label=${state} />`;
}

/** @param {{ triggers: Api["TriggerStatus"][], paused: boolean, onSend: (event: string) => void }} props */
export const Triggers = ({ triggers, paused, onSend }) => html`<div class="card flush"><table aria-label="Triggers">
  <thead><tr><th>Trigger</th><th>Overlap</th><th>Next times</th></tr></thead>
  <tbody>${triggers.map(
    (trigger) => html`<tr>
    <td>${sentence(trigger.description)}</td>
    <td class="muted">${trigger.overlap}${trigger.queued > 0 && `, with ${trigger.queued} waiting`}</td>
    <td>
      ${trigger.next_times.length > 0 && html`<ul class="times">${trigger.next_times.map((at) => html`<li><${ZonedTime} at=${at} /> <small>${trigger.timezone}</small></li>`)}</ul>`}
      ${trigger.kind === "event" && hasRole("runner") && html`<button aria-label="Send ${trigger.source}" onClick=${() => onSend(trigger.source)}>Send the event</button>`}
      ${paused && !trigger.backfill && trigger.kind !== "event" && html`<span class="muted">none while it is paused</span>`}
    </td>
  </tr>`,
  )}</tbody>
</table></div>`;

/** @param {{ firings: Api["Firing"][] }} props */
export const Firings = ({ firings }) => html`<div class="card flush"><table aria-label="Firings">
  <thead><tr><th>Time</th><th>Outcome</th><th>Run or reason</th><th>Due to</th><th>Version</th></tr></thead>
  <tbody>${firings.map(
    (firing) => html`<tr>
    <td><${Time} at=${firing.time} /></td>
    <td><${Outcome} firing=${firing} /></td>
    <td class="reason">${firing.run_state ? html`<a href=${runLink(firing.run_id)}>${firing.run_id}</a>` : firing.run_id} ${sentence(firing.reason)}</td>
    <td class="muted reason"><${Occasion} of=${firing} /></td>
    <td><a href=${versionLink(firing.pipeline)}>${firing.pipeline.split("@")[1]}</a></td>
  </tr>`,
  )}</tbody>
</table></div>`;
