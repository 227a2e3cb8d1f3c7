// The Pools page: who holds each pool that is in use, and who waits for it.
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { runLink } from "../core/route.js";
import { LoadFault, State } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";

const LISTED = 50;

/** @param {{ users: Api["Pool"]["holders"], state: string, label: string }} props */
const Users = ({ users, state, label }) => html`
  ${users.slice(0, LISTED).map(
    (user) => html`<tr>
    <td><${State} state=${state} label=${label} /></td>
    <td><a href=${runLink(user.run_id)}>${user.run_id}</a></td>
    <td><a href=${runLink(user.run_id, user.node_id)}>${user.node_id}</a></td>
    <td class="number">${user.units}</td>
    <td class="number">${user.priority}</td>
  </tr>`,
  )}
  ${users.length > LISTED && html`<tr><td><${State} state=${state} label=${label} /></td><td colspan="4" class="muted">and ${(users.length - LISTED).toLocaleString()} more</td></tr>`}`;

export function Pools() {
  const { data, error } = useData(paths.pools(), useClock(2000));
  return html`
    <div class="heading"><h1>Pools</h1></div>
    <${LoadFault} error=${error} />
    ${data?.pools.length === 0 && html`<p class="card empty spaced">No task holds a pool or waits for one.</p>`}
    ${data?.pools.map(
      ({ name, holders, waiters }) => html`<section key=${name} class="spaced" aria-label=${name}>
      <h2>${name}</h2>
      <div class="card flush"><table>
        <thead><tr><th>State</th><th>Run</th><th>Node</th><th class="number">Units</th><th class="number">Priority</th></tr></thead>
        <tbody><${Users} users=${holders} state="running" label="holds" /><${Users} users=${waiters} state="waiting" label="waits" /></tbody>
      </table></div>
    </section>`,
    )}`;
}
