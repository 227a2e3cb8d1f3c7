// The list of runs, with search, filters and paging. It is fetched every two seconds.
import { address, useClock, useData } from "./api.js";
import { Fault, Filter, State, Time, took } from "./parts.js";
import { changed, link, runLink, swap, versionLink } from "./route.js";
import { isTeam } from "./session.js";
import { html } from "./vendor/libraries.js";

const STATES = ["running", "succeeded", "failed", "cancelled", "rejected", "pending"];

export const RunTable = ({ runs }) => html`<div class="card flush"><table aria-label="Runs">
  <thead><tr><th>Run</th><th>Name</th><th>State</th><th>Started</th><th class="number">Time</th><th>Back end</th>${isTeam() && html`<th>Submitted by</th>`}</tr></thead>
  <tbody>${runs.map((run) => html`<tr key=${run.run_id}>
    <td><a href=${runLink(run.run_id)}>${run.run_id}</a></td>
    <td>${run.pipeline ? html`<a href=${versionLink(run.pipeline)}>${run.pipeline}</a>` : run.name}</td>
    <td>${run.approvals > 0 ? html`<${State} state="waiting" label="needs approval" />` : html`<${State} state=${run.state} />`}</td>
    <td><${Time} at=${run.started_at} /></td>
    <td class="number">${took(run.started_at, run.finished_at)}</td>
    <td class="muted">${run.backend}</td>
    ${isTeam() && html`<td class="muted">${run.submitted_by}</td>`}
  </tr>`)}</tbody>
</table></div>`;

export function Runs({ query }) {
  const { search, state, pipeline, waiting, cursor } = query;
  const { data, error } = useData(address("runs", { search, state, pipeline, waiting, cursor }), useClock(2000));
  return html`
    <div class="heading">
      <h1>Runs${pipeline && html` of <a href=${link(`pipelines/${pipeline.split("@")[0]}`)}>${pipeline}</a>`}</h1>
      ${pipeline && html`<a class="button" href=${changed({ pipeline: null, cursor: null })}>Show all runs</a>`}
    </div>
    <div class="toolbar">
      <input type="search" aria-label="Search" placeholder="Search by id or name" value=${search ?? ""}
        onInput=${(event) => swap({ search: event.target.value, cursor: null })} />
      <label class="toggle"><input type="checkbox" checked=${waiting === "true"} onChange=${(event) => swap({ waiting: event.target.checked || null, cursor: null })} /> Needs approval</label>
      <${Filter} states=${STATES} chosen=${state} reset=${{ cursor: null }} />
    </div>
    <${Fault} error=${error} />
    ${data?.runs.length === 0 && html`<p class="card empty">
      ${data.next ? "None among the most recent runs." : search || state || pipeline || waiting ? "No run matches." : html`There are no runs yet. <a href="#/submit">Submit a pipeline</a>, or use <code>refloat run</code>.`}
    </p>`}
    ${data?.runs.length > 0 && html`<${RunTable} runs=${data.runs} />`}
    <nav class="pager" aria-label="Pages">
      ${cursor && html`<a class="button" href=${changed({ cursor: null })}>Newest</a>`}
      ${data?.next && html`<a class="button" href=${changed({ cursor: data.next })}>Older</a>`}
    </nav>`;
}
