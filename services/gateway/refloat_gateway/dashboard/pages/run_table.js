// The table of runs, with parameters and metrics as columns that sort, and a box to pick each run.
import { asMetric, asParameter, asText, cut, isArtifact, pipelineOf, took } from "../core/format.js";
import { changed, link, runLink, versionLink } from "../core/route.js";
import { isTeam } from "../core/session.js";
import { BriefTime, Linked, RunState } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";

const BY_DEFAULT = 3;

/** A column is named as the API sorts by it, such as `metrics.fit.loss`. This gives its two parts. */
export const partsOf = (column) => column.split(/\.(.*)/s, 2);

function valueIn(run, column) {
  const [group, name] = partsOf(column);
  return Object.hasOwn(run[group] ?? {}, name) ? run[group][name] : undefined;
}

/** @param {Api["ListedRun"][]} runs */
export const columnsOf = (runs) => [
  ...new Set(
    ["metrics", "params"].flatMap((group) =>
      runs.flatMap((run) => Object.keys(run[group]).map((name) => `${group}.${name}`)),
    ),
  ),
];

/**
 * A few metrics and parameters that many of the runs have, and in which they differ.
 * @param {Api["ListedRun"][]} runs
 */
export function defaultColumns(runs) {
  const ended = runs.filter((run) => run.state === "succeeded");
  const seen = new Set();
  const telling = columnsOf(runs).filter((column) => {
    const isMetric = column.startsWith("metrics.");
    const values = (isMetric ? ended : runs).map((run) => JSON.stringify(valueIn(run, column)));
    const given = values.filter((value) => value !== undefined);
    // A run's output often only passes on a node's metric.
    const isNew = !seen.has(`${values}`) && seen.add(`${values}`);
    return isNew && given.length * 2 >= values.length && (isMetric || new Set(given).size > 1);
  });
  return ["metrics.", "params."].flatMap((group) =>
    telling.filter((column) => column.startsWith(group)).slice(0, BY_DEFAULT),
  );
}

/** Each label leads to the runs that have it, unless it is itself a link. */
export const Labels = ({ labels }) =>
  Object.keys(labels).length > 0 &&
  html`<span class="tags">${Object.entries(labels).map(([name, value]) =>
    /^https?:\/\//.test(value)
      ? html`<span class="tag">${name}=<${Linked} text=${value} /></span>`
      : html`<a class="tag" title=${value} href=${link("runs", { label: `${name}=${value}` })}>${name}=${cut(value, 40)}</a>`,
  )}</span>`;

/** Without `sort`, it is a plain heading. */
function Heading({ column, sort, children, ...more }) {
  if (!sort) return html`<th ...${more}>${children}</th>`;
  const order = { [column]: "ascending", [`-${column}`]: "descending" }[sort];
  const next = order === "descending" ? column : `-${column}`;
  return html`<th aria-sort=${order} ...${more}>
    <a class="plain" href=${changed({ sort: next, offset: null })}>${children}<span class="order" aria-hidden="true">${{ ascending: "↑", descending: "↓" }[order ?? ""] ?? "↕"}</span></a>
  </th>`;
}

function Cell({ run, column }) {
  const value = valueIn(run, column);
  const text = value === undefined ? "" : column.startsWith("metrics.") ? asMetric(value) : asParameter(value);
  return html`<td class="number" title=${isArtifact(value) ? text : asText(value)}>${cut(text, 24)}</td>`;
}

/**
 * @param {object} props
 * @param {Api["ListedRun"][]} props.runs
 * @param {Record<string, string>} [props.halted] Why nothing is running a run, by its id.
 * @param {string[]} [props.columns]
 * @param {string} [props.sort]
 * @param {string[]} [props.picked]
 * @param {(id: string) => void} [props.onPick]
 */
export function RunTable({ runs, halted = {}, columns = [], sort, picked = [], onPick }) {
  const hasLabels = runs.some((run) => Object.keys(run.labels).length > 0);
  const reasons = new Map(Object.entries(halted));
  return html`<div class="card flush"><table class="runs" aria-label="Runs">
    <thead><tr>
      ${onPick && html`<th class="pick"><span class="unseen">Compare</span></th>`}
      <th>Run</th><th>State</th>
      <${Heading} column="started" sort=${sort} class="wide">Started<//>
      <${Heading} column="duration" sort=${sort} class="number wide">Time<//>
      ${columns.map((column) => html`<${Heading} key=${column} column=${column} sort=${sort} class="number"><small>${column.startsWith("metrics.") ? "metric" : "parameter"}</small>${partsOf(column)[1]}<//>`)}
      ${hasLabels && html`<th class="wide">Labels</th>`}${isTeam() && html`<th class="wide">Submitted by</th>`}
    </tr></thead>
    <tbody>${runs.map(
      (run) => html`<tr key=${run.run_id}>
      ${onPick && html`<td class="pick"><input type="checkbox" aria-label="Compare ${run.run_id}" checked=${picked.includes(run.run_id)} onChange=${() => onPick(run.run_id)} /></td>`}
      <td class="title"><a href=${runLink(run.run_id)}>${run.run_id}</a><small>${run.pipeline ? html`<a class="plain" href=${versionLink(run.pipeline)}>${run.pipeline}</a>` : pipelineOf(run)}</small></td>
      <td title=${run.cause?.message}><${RunState} run=${run} halted=${reasons.get(run.run_id)} /></td>
      <td class="wide"><${BriefTime} at=${run.started_at} /></td>
      <td class="number wide">${(run.finished_at || !reasons.has(run.run_id)) && took(run.started_at, run.finished_at)}</td>
      ${columns.map((column) => html`<${Cell} run=${run} column=${column} />`)}
      ${hasLabels && html`<td class="wide"><${Labels} labels=${run.labels} /></td>`}
      ${isTeam() && html`<td class="muted wide">${run.submitted_by}</td>`}
    </tr>`,
    )}</tbody>
  </table></div>`;
}
