// The Graph tab, which shows one level of a run at a time. The level is drawn as a graph, or listed
// in a table if it is a loop's items or has too many nodes or edges to lay out.
import { runPath, useData } from "./api.js";
import { Fault, Filter, Pager, State, remark, stateOf } from "./parts.js";
import { changed } from "./route.js";
import { dagre, html, useMemo } from "./vendor/libraries.js";

const PAGE = 100;
const MAX_EDGES = 400;
const [WIDTH, HEIGHT] = [184, 72];
const STATES = ["running", "waiting", "failed", "succeeded", "skipped", "cancelled", "pending"];

const hasChildren = (node) => !["task", "resource"].includes(node.kind) && Object.keys(node.counts).length > 0;
const enter = (id) => changed({ in: id, node: null, offset: null, state: null });
const target = (node) => (hasChildren(node) ? enter(node.id) : changed({ node: node.id, attempt: null }));
const shortName = (node) => (node.id.endsWith("]") ? node.id.split("/").at(-1) : node.id.slice(node.parent ? node.parent.length + 1 : 0));

function Counts({ counts }) {
  const present = STATES.filter((state) => counts[state]);
  return html`<span class="counts">${present.map((state) => html`
    <span title=${state} aria-label="${counts[state]} ${state}"><${State} state=${state} label=${counts[state].toLocaleString()} /></span>`)}</span>`;
}

function Breadcrumbs({ inside }) {
  const ids = [...inside.matchAll(/\/?[^/[]+|\[\d+\]/g)].map((step) => [step[0].replace("/", ""), inside.slice(0, step.index + step[0].length)]);
  return html`<nav class="crumbs" aria-label="Level">
    <a href=${enter(null)}>Run</a>${ids.map(([name, id]) => html`<span aria-hidden="true">›</span><a href=${enter(id)}>${name}</a>`)}
    <a class="muted" href=${changed({ node: inside })}>details</a>
  </nav>`;
}

function layOut(nodes) {
  const graph = new dagre.graphlib.Graph().setGraph({ rankdir: "LR", nodesep: 18, ranksep: 44, marginx: 20, marginy: 20 });
  const numbers = new Map(nodes.map((node, n) => [node.id, `n${n}`]));
  const before = new Map(nodes.map((node) => [node.id, node.after]));
  const ancestors = new Map();
  const above = (id) => ancestors.get(id) ?? ancestors.set(id, new Set((before.get(id) ?? []).flatMap((other) => [other, ...above(other)]))).get(id);
  for (const node of nodes) graph.setNode(numbers.get(node.id), { width: WIDTH, height: HEIGHT });
  for (const node of nodes) {
    // Leave out each edge that a longer path implies (a transitive reduction). Otherwise a
    // `finally` task would have an edge from every task.
    const direct = node.after.filter((id) => numbers.has(id) && !node.after.some((other) => above(other).has(id)));
    for (const id of direct) graph.setEdge(numbers.get(id), numbers.get(node.id), {});
  }
  dagre.layout(graph);
  const curve = ({ v, w }) => {
    const [from, to] = [graph.node(v), graph.node(w)];
    const points = [{ x: from.x + WIDTH / 2, y: from.y }, ...graph.edge(v, w).points.slice(2, -2), { x: to.x - WIDTH / 2, y: to.y }];
    return points.map(({ x, y }, n) => (n ? `C${(points[n - 1].x + x) / 2},${points[n - 1].y} ${(points[n - 1].x + x) / 2},${y} ${x},${y}` : `M${x},${y}`)).join(" ");
  };
  return { ...graph.graph(), places: nodes.map((node) => graph.node(numbers.get(node.id))), edges: graph.edges().map(curve) };
}

function Drawing({ nodes, chosen }) {
  const shape = JSON.stringify(nodes.map((node) => [node.id, node.after]));
  const { width, height, places, edges } = useMemo(() => layOut(nodes), [shape]);
  return html`<div class="card flush canvas"><div class="drawing" style=${{ width: `${width}px`, height: `${height}px` }}>
    <svg width=${width} height=${height} aria-hidden="true">
      <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="5" markerHeight="5" orient="auto"><path d="M0,0 8,4 0,8z" /></marker>
      ${edges.map((path) => html`<path d=${path} marker-end="url(#arrow)" />`)}
    </svg>
    ${nodes.map((node, n) => html`<a key=${node.id} href=${target(node)} title=${node.reason || node.id} aria-current=${node.id === chosen}
      class="node ${node.state} ${hasChildren(node) ? "folded" : ""}"
      style=${{ left: `${places[n].x - WIDTH / 2}px`, top: `${places[n].y - HEIGHT / 2}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` }}>
      <b>${shortName(node)}</b>
      ${hasChildren(node) ? html`<${Counts} counts=${node.counts} />` : html`<${State} state=${stateOf(node)} />${remark(node) && html`<small>${remark(node)}</small>`}`}
    </a>`)}
  </div></div>`;
}

const Table = ({ nodes, chosen }) => html`<div class="card flush"><table>
  <thead><tr><th>Node</th><th>State</th><th>Progress</th><th>Reason</th></tr></thead>
  <tbody>${nodes.map((node) => html`<tr key=${node.id} aria-current=${node.id === chosen}>
    <td><a href=${target(node)}>${shortName(node)}</a></td>
    <td><${State} state=${stateOf(node)} /></td>
    <td>${hasChildren(node) ? html`<${Counts} counts=${node.counts} />` : remark(node)}</td>
    <td class="muted">${node.reason}</td>
  </tr>`)}</tbody>
</table></div>`;

export function Graph({ run, query, tick }) {
  const offset = +query.offset || 0;
  const { data, error } = useData(runPath(run.run_id, "/nodes", { parent: query.in, state: query.state, offset, limit: PAGE }), tick);
  const nodes = data?.nodes ?? [];
  const edges = nodes.reduce((sum, node) => sum + node.after.length, 0);
  const listed = Boolean(query.state) || data?.total > PAGE || edges > MAX_EDGES || nodes.some((node) => node.id.endsWith("]"));
  return html`
    ${(query.in || listed) && html`<div class="toolbar">
      ${query.in && html`<${Breadcrumbs} inside=${query.in} />`}
      ${listed && html`<${Filter} states=${STATES} chosen=${query.state} reset=${{ offset: null }} />`}
    </div>`}
    <${Fault} error=${error} />
    ${nodes.length > 0 && html`<${listed ? Table : Drawing} nodes=${nodes} chosen=${query.node} />`}
    ${data?.total === 0 && html`<p class="card empty">${run.state === "pending" ? "The pipeline is being compiled." : "There are no such nodes."}</p>`}
    ${data && html`<${Pager} offset=${offset} size=${PAGE} total=${data.total} />`}`;
}
