// The list of stored pipelines, with search and paging.
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { link } from "../core/route.js";
import { hasRole } from "../core/session.js";
import { LoadFault, Pager, State, Time, ZonedTime } from "../parts/basics.js";
import { Notice, useNotice } from "../parts/notice.js";
import { SearchBox } from "../parts/search.js";
import { html } from "../vendor/libraries.js";
import { NothingFires, Outcome } from "./triggers.js";

const PAGE = 50;

/** @param {{ triggers: Api["TriggerStatus"][] }} props */
function NextTime({ triggers }) {
  const schedules = triggers.filter((each) => !each.backfill && each.next_times.length > 0);
  const [first] = schedules.sort((a, b) => Date.parse(a.next_times[0]) - Date.parse(b.next_times[0]));
  return first && html`<${ZonedTime} at=${first.next_times[0]} /> <small>${first.timezone}</small>`;
}

/** @param {{ pipeline: Api["StoredPipeline"] }} props */
function Row({ pipeline }) {
  const {
    name,
    version,
    paused,
    triggers,
    firings: [last],
  } = pipeline;
  const described = triggers.map((each) => each.description);
  return html`<tr>
    <td><a href=${link(`pipelines/${name}`)}>${name}</a></td>
    <td class="number">${version}</td>
    <td class="muted reason">${described[0] ?? "none"}${described.length > 1 && `, and ${described.length - 1} more`}</td>
    <td>${paused ? html`<${State} state="paused" />` : html`<${NextTime} triggers=${triggers} />`}</td>
    <td title=${last?.reason}>${last && html`<${Outcome} firing=${last} /> <span class="muted"><${Time} at=${last.time} /></span>`}</td>
  </tr>`;
}

/** @param {{ query: Query }} props */
export function Pipelines({ query }) {
  const offset = Number(query.offset) || 0;
  const { earlier: data, error } = useData(
    paths.pipelines({ search: query.search, offset, limit: PAGE }),
    useClock(5000),
  );
  const [notice, setNotice] = useNotice("pipelines");
  return html`
    <div class="heading"><h1>Pipelines</h1><a class="button" hidden=${!hasRole("runner")} href=${link("submit", { to: "deploy" })}>Deploy a pipeline</a></div>
    <${Notice} notice=${notice} onClose=${() => setNotice(undefined)} />
    <${NothingFires} />
    <div class="toolbar">
      <${SearchBox} value=${query.search} placeholder="Search by name" />
    </div>
    <${LoadFault} error=${error} />
    ${data?.total === 0 && html`<p class="card empty">${query.search ? "No pipeline matches." : html`There are no stored pipelines yet. Deploy one here, or use <code>refloat deploy</code>.`}</p>`}
    ${
      data &&
      data.pipelines.length > 0 &&
      html`<div class="card flush"><table aria-label="Pipelines">
      <thead><tr><th>Name</th><th class="number">Version</th><th>Triggers</th><th>Next time</th><th>Last firing</th></tr></thead>
      <tbody>${data.pipelines.map((pipeline) => html`<${Row} key=${pipeline.name} pipeline=${pipeline} />`)}</tbody>
    </table></div>`
    }
    ${data && html`<${Pager} offset=${offset} size=${PAGE} total=${data.total} />`}`;
}
