// The side panel for one node: its state, attempts, log, metrics, inputs, outputs and manifest.
import { allNumbers } from "../core/api.js";
import { count, sentence, took } from "../core/format.js";
import { useClock, useData, useFocusReturn } from "../core/hooks.js";
import { paths, runPath } from "../core/paths.js";
import { changed, go, opening, runLink, swap } from "../core/route.js";
import { hasRole } from "../core/session.js";
import { Approval } from "../forms/approval.js";
import { Log } from "../outputs/log.js";
import { Reported } from "../outputs/metrics.js";
import { Values } from "../outputs/values.js";
import { LoadFault, Prose, Tabs, Time } from "../parts/basics.js";
import { html, useEffect, useRef } from "../vendor/libraries.js";
import { enter, hasChildren } from "./graph.js";
import { NodeState, Remark, presentAttempt } from "./node_state.js";
import { NodeOutputs } from "./results.js";

const INSIDE = 20;

/** A verdict's advice, with the run and the node in place of the words that stand for them. */
export const Advice = ({ text, runId, nodeId }) =>
  html`<${Prose} text=${nodeId ? text.replace("RUN NODE", () => `${runId} ${/^[\w/-]+$/.test(nodeId) ? nodeId : `'${nodeId}'`}`) : text} />`;

function Manifest({ path, tick }) {
  const { data, error } = useData(path, tick, { exact: allNumbers });
  return data
    ? html`<pre class="log" tabindex="0" aria-label="Manifest">${JSON.stringify(data, null, 2)}</pre>`
    : html`<p class="muted">${error?.message}</p>`;
}

/** @param {{ failure: Api["Failure"], runId: string, nodeId: string, children: unknown }} props */
const Verdict = ({
  failure,
  runId,
  nodeId,
  children,
}) => html`<div class="banner ${failure.verdict === "wait" ? "waiting" : "failed"}">
  <b>${sentence(failure.message)}</b><p><${Advice} text=${failure.advice} runId=${runId} nodeId=${nodeId} /></p>
  <p class="muted">Verdict ${failure.verdict}, by <code>${failure.rule}</code>${children}</p>
</div>`;

/** Other runs take and return the pool, and this run has no event for that. So it asks by the clock. */
function PoolWait({ runId, node }) {
  const { data } = useData(paths.node(runId, node.id), useClock(2000));
  return html`<p class="banner waiting">${sentence((data?.waits_for === "pool" ? data : node).reason)}. <a href="#/pools">See the pools</a></p>`;
}

/** The tasks in a group, a loop or a trial, which have the logs. */
function Inside({ runId, node, tick }) {
  const { data, error } = useData(paths.nodes(runId, { parent: node.id, deep: true, limit: INSIDE }), tick);
  return html`<${LoadFault} error=${error} />
    <table aria-label="Tasks"><tbody>${data?.nodes.map(
      (each) => html`<tr key=${each.id}>
      <td><a href=${opening(each.id)}>${each.id.slice(node.id.length).replace(/^\//, "")}</a></td><td><${NodeState} node=${each} /></td><td class="muted"><${Remark} node=${each} /></td>
    </tr>`,
    )}</tbody></table>
    <p class="footnote">${data && data.total > INSIDE && html`<span>${INSIDE} of ${count(data.total, "task")}</span>`}<a href=${enter(node.id)}>Open it in the graph</a></p>`;
}

/** @param {{ run: Api["RunOverview"], node: Api["NodeDetail"], attempt?: Api["Attempt"] }} props */
function Situation({ run, node, attempt }) {
  const about = { runId: run.run_id, nodeId: node.id };
  const isRejected = node.state === "failed" && node.approval?.approved === false;
  const isExplained = node.wait || node.waits_for;
  const budget = attempt?.budget;
  return html`
    ${node.cached_from && node.state === "succeeded" && html`<p>Its result is from <a href=${runLink(node.cached_from)}>${node.cached_from}</a>.</p>`}
    ${node.wait && html`<${Verdict} failure=${node.wait} ...${about}>${node.until && html`, until <${Time} at=${node.until} />`}<//>`}
    ${attempt?.failure && html`<${Verdict} failure=${attempt.failure} ...${about}>${budget && budget.limit > 0 && `; ${budget.spent} of ${budget.limit} retries used`}<//>`}
    ${node.waits_for === "pool" && html`<${PoolWait} runId=${run.run_id} node=${node} />`}
    ${node.waits_for === "sleep" && html`<p class="banner waiting">It sleeps until <${Time} at=${node.until} />.</p>`}
    ${node.approval && html`<${Approval} run=${run} node=${node} approval=${node.approval} />`}
    ${node.reason && !isExplained && !attempt?.failure && !isRejected && html`<p class="muted">${sentence(node.reason)}.</p>`}
    ${node.until && !isExplained && html`<p class="muted">The next attempt is due at <${Time} at=${node.until} />.</p>`}`;
}

/** @param {{ run: Api["RunOverview"], node: Api["NodeDetail"], attempt?: Api["Attempt"] }} props */
function Outputs({ run, node, attempt }) {
  // What is shown as the node's result is not repeated under the attempt that made it.
  const madeResult = attempt && attempt === node.attempts.at(-1) && !attempt.facts && !node.cached_from;
  const besides = Object.entries(attempt?.outputs ?? {}).filter(([name]) => !(madeResult && name in node.outputs));
  const why = attempt?.facts
    ? " before it failed. They may be incomplete"
    : ", which no output declares, or which are no longer the node's result";
  return html`
    ${(!besides.length || Object.keys(node.outputs).length > 0) && html`<${NodeOutputs} run=${run} node=${node} />`}
    ${
      attempt &&
      besides.length > 0 &&
      html`<section aria-label="Outputs of attempt ${attempt.number}">
      <p class="muted">Attempt ${attempt.number} wrote these${why}.</p>
      <${Values} values=${Object.fromEntries(besides)} runId=${run.run_id} outputsOf=${{ node: node.id, attempt: attempt.number }} />
    </section>`
    }`;
}

/** @param {TabProps & { node: Api["NodeDetail"], onRetry: (options: object) => void }} props */
function Details({ run, query, tick, node, onRetry }) {
  const present = presentAttempt(node);
  const attempt = node.attempts.find((each) => each.number === Number(query.attempt)) ?? present;
  const hasRun = attempt && !hasChildren(node);
  const offered = {
    tasks: hasChildren(node),
    log: hasRun,
    metrics: hasRun || node.cached_from,
    inputs: true,
    outputs: true,
    manifest: hasRun && run.backend === "kubernetes",
  };
  const views = Object.keys(offered).filter((name) => offered[name]);
  const view =
    views.find((name) => name === query.view) ?? views.find((name) => ["tasks", "log"].includes(name)) ?? "outputs";
  const record = (name) => runPath(run.run_id, name, { node: node.id, attempt: attempt?.number });
  const isLive = !run.finished_at;
  const noMetrics = html`<p class="muted">It has reported no metrics. A Python step calls <code>refloat.report(loss=0.1)</code>, and any task can print <code>reported metrics: loss=0.1</code>.</p>`;
  return html`
    <div class="toolbar">
      <span><${NodeState} node=${node} /> <span class="muted"><${Remark} node=${node} /></span></span>
      ${
        node.attempts.length > (present ? 1 : 0) &&
        html`<select aria-label="Attempt" value=${attempt?.number ?? ""} onChange=${(event) => swap({ attempt: event.target.value })}>
        ${!present && html`<option value="">Since the last retry</option>`}
        ${node.attempts.map((each) => html`<option value=${each.number}>Attempt ${each.number}, ${took(each.started_at, each.finished_at) || "not started"}</option>`)}
      </select>`
      }
      ${hasRole("runner") && isLive && !run.cancelling && node.state === "failed" && !node.tolerated && html`<button onClick=${() => onRetry({ only_nodes: [node.id] })}>Retry this node</button>`}
      ${hasRole("runner") && !isLive && node.state === "succeeded" && html`<button onClick=${() => onRetry({ from_nodes: [node.id] })}>Rerun from here</button>`}
    </div>
    <${Situation} run=${run} node=${node} attempt=${attempt} />
    <${Tabs} label="Of the node" names=${views} chosen=${view} linkTo=${(name) => changed({ view: name })} />
    ${view === "tasks" && html`<${Inside} runId=${run.run_id} node=${node} tick=${tick} />`}
    ${view === "log" && html`<${Log} key=${attempt?.number} path=${record("/logs")} isRunning=${!attempt?.finished_at} />`}
    ${view === "metrics" && html`<${Reported} run=${run} node=${node} attempt=${query.attempt && attempt} otherwise=${noMetrics} />`}
    ${view === "manifest" && html`<${Manifest} path=${record("/manifest")} tick=${node.state} />`}
    ${view === "inputs" && html`<${Values} values=${node.inputs} runId=${run.run_id} />`}
    ${view === "outputs" && html`<${Outputs} run=${run} node=${node} attempt=${attempt} />`}`;
}

/** @param {TabProps & { nodeId: string, onRetry: (options: object) => void }} props */
export function NodePanel({ nodeId, ...props }) {
  const { data: node, error } = useData(paths.node(props.run.run_id, nodeId), props.tick, { exact: allNumbers });
  const panel = useRef(/** @type {HTMLElement | null} */ (null));
  useFocusReturn();
  useEffect(() => panel.current?.focus({ preventScroll: true }), []);
  // It has its full height only once the node has come.
  useEffect(() => {
    const top = panel.current?.getBoundingClientRect().top ?? 0;
    if (top < 0 || top > innerHeight * 0.6) panel.current?.scrollIntoView({ block: "start" });
  }, [Boolean(node)]);
  const closed = changed({ node: null, attempt: null, view: null });
  return html`<aside class="card panel" ref=${panel} tabindex="-1" aria-label="Node" onKeyDown=${(event) => event.key === "Escape" && go(closed)}>
    <div class="heading"><h2>${nodeId}</h2><a class="button" href=${closed} aria-label="Close">✕</a></div>
    <${LoadFault} error=${error} />
    ${node && html`<${Details} node=${node} ...${props} />`}
  </aside>`;
}
