// The list of runs, with its filters, its columns and the way to a comparison.
import { allNumbers } from "../core/api.js";
import { count } from "../core/format.js";
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { allOf, changed, link, swap } from "../core/route.js";
import { hasRole } from "../core/session.js";
import { Empty, LoadFault, Pager } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";
import { Filters, filtersOf, isFiltered } from "./filters.js";
import { RunTable, columnsOf, defaultColumns, partsOf } from "./run_table.js";
import { Trends } from "./trends.js";

const PAGE = 50;
const MOST_COMPARED = 10;
/** In the address, this tells a choice of no columns from no choice. */
const NO_COLUMNS = "none";

const toggled = (list, item) => (list.includes(item) ? list.filter((other) => other !== item) : [...list, item]);

export const NoRunsYet = () =>
  html`<${Empty}>There are no runs yet.${hasRole("runner") && html` <a href="#/submit">Submit a pipeline</a>, or use <code>refloat run</code>.`}<//>`;

function ColumnChoice({ offered, shown, sort }) {
  function toggle(column) {
    const next = toggled(shown, column);
    swap({ column: next.length ? next : NO_COLUMNS, ...(sort.replace(/^-/, "") === column && { sort: null }) });
  }
  const group = (prefix, title) => {
    const columns = offered.filter((column) => column.startsWith(prefix));
    return (
      columns.length > 0 &&
      html`<fieldset><legend>${title}</legend>${columns.map(
        (column) => html`<label key=${column}>
      <input type="checkbox" checked=${shown.includes(column)} onChange=${() => toggle(column)} /> ${partsOf(column)[1]}
    </label>`,
      )}</fieldset>`
    );
  };
  return (
    offered.length > 0 &&
    html`<button popovertarget="columns">Columns</button>
    <div id="columns" class="card" popover="auto">${group("metrics.", "Metrics")}${group("params.", "Parameters")}</div>`
  );
}

/** @param {{ query: Query, pipeline?: string }} props `pipeline` fixes the stored pipeline whose runs they are. */
export function RunList({ query, pipeline }) {
  const tick = useClock(2000);
  const [offset, sort] = [Number(query.offset) || 0, query.sort ?? "-started"];
  const filters = { ...filtersOf(query), ...(pipeline && { pipeline }) };
  const {
    data: current,
    earlier,
    error,
  } = useData(paths.runs({ ...filters, sort, cursor: offset || null, limit: PAGE }), tick, { exact: allNumbers });
  const data = current ?? (error ? undefined : earlier);
  const runs = data?.runs ?? [];
  const { data: halted } = useData(runs.some((run) => !run.finished_at) && paths.halted(), tick);

  const sorted = /^-?((?:params|metrics)\..+)/.exec(sort)?.slice(1) ?? [];
  const chosen = query.column ? allOf("column").filter((each) => each.includes(".")) : defaultColumns(runs);
  const columns = [...new Set([...chosen, ...sorted])];
  const picked = allOf("pick");
  const canCompare = picked.length >= 2 && picked.length <= MOST_COMPARED;
  const hint = picked.length > MOST_COMPARED ? `Pick at most ${MOST_COMPARED} runs` : "Pick runs to compare them";
  return html`
    <${Filters} query=${query} isOfOnePipeline=${Boolean(pipeline)} />
    <${LoadFault} error=${error} />
    ${query.trends && query.name && html`<${Trends} filters=${filters} />`}
    ${data?.total === 0 && (isFiltered(query) ? html`<${Empty}>No run matches.<//>` : pipeline ? html`<${Empty}>It has no runs.<//>` : html`<${NoRunsYet} />`)}
    ${
      Boolean(data?.total) &&
      html`<div class="toolbar tight">
        <span class="muted" role="status">${count(data?.total, "run")}</span>
        <div class="actions">
          ${picked.length > 0 && html`<button class="link" onClick=${() => swap({ pick: null })}>Unpick ${count(picked.length, "run")}</button>`}
          ${canCompare ? html`<a class="button primary" href=${link("compare", { run: picked })}>Compare ${picked.length} runs</a>` : html`<span class="muted">${hint}</span>`}
          ${query.name && html`<a class="button" href=${changed({ trends: query.trends ? null : "shown" })}>${query.trends ? "Hide" : "Show"} trends</a>`}
          <${ColumnChoice} offered=${[...new Set([...columnsOf(runs), ...columns])]} shown=${columns} sort=${sort} />
        </div>
      </div>
      <div aria-busy=${!current}>
        <${RunTable} runs=${runs} halted=${halted} columns=${columns} sort=${sort} picked=${picked} onPick=${(id) => swap({ pick: toggled(allOf("pick"), id) })} />
      </div>
      <${Pager} offset=${offset} size=${PAGE} total=${data?.total} />`
    }`;
}

/** @param {{ query: Query }} props */
export const Runs = ({ query }) =>
  html`<div class="heading"><h1>Runs${query.pipeline && ` of ${query.pipeline}`}</h1></div><${RunList} query=${query} />`;
