// The Compare page: runs side by side, with their metrics and curves, and all that differs between them.
import { allNumbers } from "../core/api.js";
import { asText, count, cut, inBrief, isArtifact, sentence, toNumber, took } from "../core/format.js";
import { useClock, useData, useLoaded } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { allOf, changed, runLink, swap } from "../core/route.js";
import { curveOption, curveReader } from "../outputs/metrics.js";
import { BriefTime, Empty, LoadFault, Prose, RunState } from "../parts/basics.js";
import { Chart } from "../parts/chart.js";
import { html } from "../vendor/libraries.js";

const SECTIONS = {
  metrics: "Metrics",
  params: "Parameters",
  code: "Code",
  data: "Data",
  environment: "Environment",
  labels: "Labels",
};
const MEASURED_NODES = 4;
const CURVES = 12;

function Cell({ value, first, isMetric }) {
  if (value === null) return html`<td class="muted">none</td>`;
  const isChanged = JSON.stringify(value) !== JSON.stringify(first);
  const change = (toNumber(value) ?? NaN) - (toNumber(first) ?? NaN);
  // Only a metric is rounded. Two parameters that differ must not look the same.
  const text = isArtifact(value) ? inBrief(value) : isMetric ? inBrief(toNumber(value) ?? value) : asText(value);
  return html`<td class=${isChanged ? "changed" : ""} title=${asText(value)}>
    <code>${cut(text, 600)}</code>${isMetric && Boolean(change) && html` <small>${change > 0 ? "+" : "−"}${+Math.abs(change).toPrecision(3)}</small>`}
  </td>`;
}

/** @param {{ name: string, rows: Api["Difference"][], width: number, showsAll: boolean }} props */
function Section({ name, rows, width, showsAll }) {
  const isMetric = name === "metrics";
  const different = rows.filter((row) => row.differs);
  const summary = different.length
    ? `${different.length} of ${rows.length} differ${different.length === 1 ? "s" : ""}`
    : "the same";
  return (
    rows.length > 0 &&
    html`<tbody aria-label=${SECTIONS[name]}>
    <tr class="section"><th colspan=${width + 1} scope="rowgroup">${SECTIONS[name]} <small>${summary}</small></th></tr>
    ${(showsAll || isMetric ? rows : different).map(
      ({ name, values }) => html`<tr key=${name}>
      <th scope="row">${name}</th>${values.map((value) => html`<${Cell} value=${value} first=${values[0]} isMetric=${isMetric} />`)}
    </tr>`,
    )}
  </tbody>`
  );
}

/** @param {{ runs: Api["RunSummary"][] }} props */
function Curves({ runs }) {
  // A node's metric is named `node.name`, and no node's id has a dot.
  const nodesOf = (run) =>
    new Set(
      Object.keys(run.metrics)
        .filter((name) => name.includes("."))
        .map((name) => name.split(".")[0]),
    );
  const nodes = [...new Set(runs.flatMap((run) => [...nodesOf(run)]))];
  const { data, error } = useLoaded(
    JSON.stringify(runs.map((run) => [run.run_uid, run.epoch, run.state])),
    async (signal) => {
      const charts = new Map();
      for (const node of nodes.slice(0, MEASURED_NODES)) {
        const read = (run) => (nodesOf(run).has(node) ? curveReader(run.run_id, node)(signal) : []);
        (await Promise.all(runs.map(read))).forEach((curves, number) => {
          for (const [name, curve] of curves)
            charts.set(`${node}.${name}`, [
              ...(charts.get(`${node}.${name}`) ?? []),
              { name: runs[number].run_id, number, curve },
            ]);
        });
      }
      return [...charts].filter(([, lines]) => lines.some(({ curve }) => curve.points.length > 1));
    },
  );
  if (!data?.length) return html`<${LoadFault} error=${error} />`;
  const hasMore = nodes.length > MEASURED_NODES || data.length > CURVES;
  return html`<section aria-label="Curves">
    <div class="charts">${data.slice(0, CURVES).map(([name, lines]) => html`<${Chart} key=${name} title=${name} summary=${count(lines.length, "run")} inputs=${[lines]} option=${() => curveOption(lines)} />`)}</div>
    ${hasMore && html`<p class="footnote">These are at most ${CURVES} curves, of the first ${MEASURED_NODES} nodes. Each run's results have them all.</p>`}
    ${runs.some((run) => !run.finished_at) && html`<p class="footnote">A run's curves are added when it ends.</p>`}
  </section>`;
}

/** @param {{ change: Api["FileDiff"], first: string }} props */
function Diff({ change: { run_id, file, diff }, first }) {
  const tone = (line) => ({ "+": "added", "-": "removed", "@": "muted" })[line[0]];
  return html`<section class="card" aria-label="Changes to ${file} in ${run_id}">
    <h2><code>${file}</code> <small>from ${first} to ${run_id}</small></h2>
    <pre class="log diff" tabindex="0">${diff.split("\n").map((line) => html`<div class=${tone(line)}>${line}</div>`)}</pre>
  </section>`;
}

/** @param {{ query: Query }} props */
export function Compare({ query }) {
  const ids = allOf("run");
  const { data, error } = useData(ids.length > 1 && paths.compare(ids), useClock(15_000), { exact: allNumbers });
  const { data: halted } = useData(data?.runs.some((run) => !run.finished_at) && paths.halted(), data);
  const showsAll = query.rows === "all";
  const others = (id) => ids.filter((other) => other !== id);
  return html`
    <div class="heading">
      <h1>Compare runs</h1>
      <label class="actions"><input type="checkbox" checked=${showsAll} onChange=${() => swap({ rows: showsAll ? null : "all" })} /> Show what is the same too</label>
    </div>
    <${LoadFault} error=${error} />
    ${ids.length < 2 && html`<${Empty}>Pick two or more in <a href="#/runs">the list of runs</a>.<//>`}
    ${
      data &&
      html`<div class="stack spaced">
      ${data.notes.map((note) => html`<p class="banner"><${Prose} text=${sentence(note)} />.</p>`)}
      <div class="card flush"><table class="comparison" aria-label="Comparison">
        <thead><tr><td></td>${data.runs.map(
          (run, n) => html`<th scope="col" key=${run.run_id}>
          <a href=${runLink(run.run_id)}>${run.run_id}</a>
          <div><${RunState} run=${run} halted=${new Map(Object.entries(halted ?? {})).get(run.run_id)} /> <small><${BriefTime} at=${run.started_at} />${run.finished_at && `, ${took(run.started_at, run.finished_at)}`}</small></div>
          <small>
            ${n === 0 ? "the baseline" : html`<a aria-label="Make ${run.run_id} the baseline" href=${changed({ run: [run.run_id, ...others(run.run_id)] })}>make it the baseline</a>`}
            ${ids.length > 2 && html` · <a aria-label="Remove ${run.run_id}" href=${changed({ run: others(run.run_id) })}>remove</a>`}
          </small>
        </th>`,
        )}</tr></thead>
        ${Object.keys(SECTIONS).map((name) => html`<${Section} name=${name} rows=${data[name]} width=${ids.length} showsAll=${showsAll} />`)}
      </table></div>
      <${Curves} runs=${data.runs} />
      ${data.diffs.map((change) => html`<${Diff} change=${change} first=${ids[0]} />`)}
    </div>`
    }`;
}
