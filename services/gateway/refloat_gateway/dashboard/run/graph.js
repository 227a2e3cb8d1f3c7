// The Graph tab, which shows one level of a run at a time. The level is drawn as a graph, or listed
// in a table if it is a loop's items or has too many nodes or edges to lay out. A filter by state
// lists the nodes at every depth.
import { useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { NODES_IN_A_PAGE, changed, opening } from "../core/route.js";
import { Empty, LoadFault, Pager, State, StateFilter } from "../parts/basics.js";
import { Drawing, useCurrentInView } from "../parts/drawing.js";
import { html } from "../vendor/libraries.js";
import { NodeState, Remark } from "./node_state.js";

const MAX_EDGES = 400;
const STATES = ["running", "waiting", "failed", "succeeded", "skipped", "cancelled", "pending"];

/** @param {Api["GraphNode"]} node */
export const hasChildren = (node) => !["task", "resource"].includes(node.kind) && Object.keys(node.counts).length > 0;

export const enter = (id) =>
  changed({ tab: null, in: id, node: null, attempt: null, view: null, offset: null, state: null });

/** A group that has failed by itself, as on its outputs, has an attempt of its own to show. */
const target = (node) =>
  hasChildren(node) && !(node.state === "failed" && node.attempts.length) ? enter(node.id) : opening(node.id);

/** A node's id from the level `inside` on. An item keeps the name of its loop. */
function nameIn(inside, id) {
  if (!inside) return id;
  return id[inside.length] === "[" ? id.slice(inside.lastIndexOf("/") + 1) : id.slice(inside.length + 1);
}

function Counts({ counts }) {
  const present = STATES.filter((state) => counts[state]);
  return html`<span class="counts">${present.map(
    (state) => html`
    <span title=${state} role="img" aria-label="${counts[state]} ${state}"><${State} state=${state} label=${counts[state].toLocaleString()} /></span>`,
  )}</span>`;
}

const Progress = ({ node }) =>
  hasChildren(node) ? html`<${Counts} counts=${node.counts} />` : html`<${Remark} node=${node} />`;

function Breadcrumbs({ inside }) {
  const levels = [...inside.matchAll(/\/?[^/[]+|\[\d+\]/g)].map((step) => [
    step[0].replace("/", ""),
    inside.slice(0, step.index + step[0].length),
  ]);
  return html`<nav class="crumbs" aria-label="Level">
    <a href=${enter(null)}>Run</a>${levels.map(([name, id]) => html`<span aria-hidden="true">›</span><a href=${enter(id)}>${name}</a>`)}
    <a class="muted" href=${opening(inside)}>details</a>
  </nav>`;
}

/** @param {{ nodes: Api["GraphNode"][], inside?: string, chosen?: string }} props */
const Table = ({
  nodes,
  inside,
  chosen,
}) => html`<div class="card flush" ref=${useCurrentInView(chosen)}><table aria-label="Nodes">
  <thead><tr><th>Node</th><th>State</th><th>Progress</th><th>Reason</th></tr></thead>
  <tbody>${nodes.map(
    (node) => html`<tr key=${node.id} aria-current=${node.id === chosen}>
    <td><a href=${target(node)}>${nameIn(inside, node.id)}</a></td>
    <td><${NodeState} node=${node} /></td>
    <td><${Progress} node=${node} /></td>
    <td class="muted reason">${node.reason}</td>
  </tr>`,
  )}</tbody>
</table></div>`;

/** @param {Api["GraphNode"]} node */
const asBox = (node, inside) => ({
  id: node.id,
  after: node.after,
  name: nameIn(inside, node.id),
  href: target(node),
  title: node.reason ? `${node.id}: ${node.reason}` : node.id,
  class: `${node.state} ${hasChildren(node) ? "folded" : ""}`,
  body: html`<${NodeState} node=${node} /><small><${Progress} node=${node} /></small>`,
});

/** @param {TabProps} props */
export function Graph({ run, query, tick }) {
  const offset = Number(query.offset) || 0;
  const filter = query.state && { state: query.state, deep: true, attempted: false };
  const { data, error } = useData(
    paths.nodes(run.run_id, { parent: query.in, ...filter, offset, limit: NODES_IN_A_PAGE }),
    tick,
  );
  const page = data?.nodes ?? [];
  // Nothing in a name says which page has it, so the chosen node is put at the top of this one.
  const isElsewhere = !filter && page.length < (data?.total ?? 0) && !page.some((node) => node.id === query.node);
  const { data: chosen } = useData(isElsewhere && query.node ? paths.node(run.run_id, query.node) : null, tick);
  const nodes = chosen && (chosen.parent ?? undefined) === query.in ? [chosen, ...page] : page;
  const edges = nodes.reduce((sum, node) => sum + node.after.length, 0);
  const isListed =
    Boolean(filter) ||
    (data?.total ?? 0) > NODES_IN_A_PAGE ||
    edges > MAX_EDGES ||
    nodes.some((node) => node.id.endsWith("]"));
  const states = STATES.filter((state) => run.counts[state] || state === query.state);
  return html`
    <div class="toolbar">
      ${query.in ? html`<${Breadcrumbs} inside=${query.in} />` : html`<${Counts} counts=${run.counts} />`}
      ${(states.length > 1 || filter) && html`<${StateFilter} states=${states} chosen=${query.state} reset=${{ offset: null }} />`}
    </div>
    <${LoadFault} error=${error} />
    ${nodes.length > 0 && (isListed ? html`<${Table} nodes=${nodes} inside=${query.in} chosen=${query.node} />` : html`<${Drawing} boxes=${nodes.map((node) => asBox(node, query.in))} chosen=${query.node} />`)}
    ${data?.total === 0 && html`<${Empty}>${run.state === "pending" ? "The pipeline is being compiled." : "There are no such nodes."}<//>`}
    ${data && html`<${Pager} offset=${offset} size=${NODES_IN_A_PAGE} total=${data.total} />`}`;
}
