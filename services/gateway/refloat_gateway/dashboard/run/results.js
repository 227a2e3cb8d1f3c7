// The Results tab: the run's metrics, parameters and outputs, and then what each task has to show.
import { allNumbers } from "../core/api.js";
import { useData, useSeen } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { link, opening } from "../core/route.js";
import { MetricTiles, Reported } from "../outputs/metrics.js";
import { Values, hasArtifacts } from "../outputs/values.js";
import { LoadFault, Pager } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";
import { NodeState, Remark, presentAttempt } from "./node_state.js";

const PAGE = 50;

const lineageLink = (runId, of) => (output) => link(`runs/${runId}`, { tab: "lineage", of, output });

/** @param {{ run: Api["RunOverview"], node: Api["Node"] }} props */
export function NodeOutputs({ run, node }) {
  const needsMedia = Object.values(node.outputs).some(hasArtifacts);
  const { data: media, error } = useData(needsMedia && paths.media(run.run_id, node.id), run.epoch);
  if (needsMedia && !media) return html`<${LoadFault} error=${error} />`;
  const lineageOf = node.state === "succeeded" && lineageLink(run.run_id, node.id);
  return html`<${Values} values=${node.outputs} runId=${run.run_id} outputsOf=${{ node: node.id }} lineageOf=${lineageOf} media=${media} />`;
}

/**
 * What the node's last attempt wrote without declaring it, such as a Flyte deck.
 * @param {Api["Node"]} node
 */
function undeclared(node) {
  const attempt = presentAttempt(node);
  // A retry leaves the earlier result with its attempt, where only the node's panel shows it.
  const isOwn = node.state === "succeeded" || attempt?.facts;
  const written = Object.entries((isOwn && attempt?.outputs) || {});
  return Object.fromEntries(written.filter(([name]) => !Object.hasOwn(node.outputs, name)));
}

/** @param {Api["Node"]} node */
const mayHaveCurves = (node) => node.state === "running" || node.trial || Object.keys(node.metrics).length > 0;

/** @param {{ run: Api["RunOverview"], node: Api["GraphNode"] }} props */
function NodeCard({ run, node }) {
  const [element, isSeen] = useSeen();
  const [others, last] = [undeclared(node), node.attempts.at(-1)];
  return html`<section class="card result" tabindex="-1" ref=${element} aria-label=${node.id}>
    <div class="heading"><h2><a href=${opening(node.id)}>${node.id}</a></h2><${NodeState} node=${node} /><span class="muted"><${Remark} node=${node} /></span></div>
    ${
      isSeen &&
      html`
      ${mayHaveCurves(node) && html`<${Reported} run=${run} node=${node} />`}
      ${Object.keys(node.outputs).length > 0 && html`<${NodeOutputs} run=${run} node=${node} />`}
      ${
        last &&
        Object.keys(others).length > 0 &&
        html`
        ${last.facts && html`<p class="muted">It wrote these before it failed. They may be incomplete.</p>`}
        <${Values} values=${others} runId=${run.run_id} outputsOf=${{ node: node.id, attempt: last.number }} />`
      }`
    }
  </section>`;
}

/** @param {TabProps} props */
export function Results({ run, query, tick }) {
  const offset = Number(query.offset) || 0;
  const { data, error } = useData(paths.nodes(run.run_id, { deep: true, offset, limit: PAGE }), tick, {
    exact: allNumbers,
  });
  // What an attempt of a node that is pending again has written is no result of the run.
  const hasResults = (node) =>
    node.state !== "pending" &&
    (mayHaveCurves(node) || Object.keys({ ...node.outputs, ...undeclared(node) }).length > 0);
  const hasOutputs = Object.keys(run.outputs).length > 0;
  return html`<div class="stack">
    ${Object.keys(run.metrics).length > 0 && html`<section class="card" aria-label="Metrics"><h2>Metrics</h2><${MetricTiles} metrics=${run.metrics} /></section>`}
    <div class="columns">
      <section class="card" aria-label="Parameters"><h2>Parameters</h2><${Values} values=${run.params} runId=${run.run_id} /></section>
      <section class="card" aria-label="Outputs">
        <h2>Outputs</h2>
        ${hasOutputs || run.state === "succeeded" ? html`<${Values} values=${run.outputs} runId=${run.run_id} outputsOf=${{}} lineageOf=${lineageLink(run.run_id)} isFolded />` : html`<p class="muted">A run has outputs once it has succeeded.</p>`}
      </section>
    </div>
    <${LoadFault} error=${error} />
    ${data?.nodes.filter(hasResults).map((node) => html`<${NodeCard} key=${node.id} run=${run} node=${node} />`)}
  </div>
  ${data && html`<${Pager} offset=${offset} size=${PAGE} total=${data.total} />`}`;
}
