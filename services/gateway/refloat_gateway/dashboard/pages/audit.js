// The Audit page: who did what in the project, the newest first.
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { changed } from "../core/route.js";
import { LoadFault, Time } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";

const only = (filter) => changed({ ...filter, cursor: null });

/** @param {Api["AuditEntry"]} entry */
const Row = ({ time, by, action, kind, name, detail }) => html`<tr>
  <td><${Time} at=${time} /></td>
  <td>${by ? html`<a href=${only({ by })}>${by}</a>` : html`<span class="muted">not named</span>`}</td>
  <td>${action}</td>
  <td class="reason"><span class="muted">${kind}</span> <a href=${only({ name })}>${name}</a></td>
  <td class="muted reason">${detail}</td>
</tr>`;

/** @param {{ query: Query }} props */
export function Audit({ query: { by, name, cursor } }) {
  const { data, error } = useData(paths.audit({ by, name, cursor }), useClock(5000));
  return html`
    <div class="heading">
      <h1>Audit trail${name && ` of ${name}`}${by && `, for ${by}`}</h1>
      ${(by || name) && html`<a class="button" href=${only({ by: null, name: null })}>Show all</a>`}
    </div>
    <${LoadFault} error=${error} />
    ${data?.entries.length === 0 && html`<p class="card empty spaced">${data.next ? "Nothing among the most recent entries." : "Nothing is recorded."}</p>`}
    ${
      data &&
      data.entries.length > 0 &&
      html`<div class="card flush spaced"><table aria-label="Audit trail">
      <thead><tr><th>Time</th><th>Who</th><th>Did</th><th>What</th><th>Detail</th></tr></thead>
      <tbody>${data.entries.map((entry) => html`<${Row} ...${entry} />`)}</tbody>
    </table></div>`
    }
    <nav class="pager" aria-label="Pages">
      ${cursor && html`<a class="button" href=${changed({ cursor: null })}>Newest</a>`}
      ${data?.next && html`<a class="button" href=${changed({ cursor: data.next })}>Older</a>`}
    </nav>`;
}
