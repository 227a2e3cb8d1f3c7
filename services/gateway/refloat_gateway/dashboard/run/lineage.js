// The Lineage tab: each attempt behind an output, with its code, its commit and its inputs.
import { allNumbers } from "../core/api.js";
import { cut, inBrief, isArtifact, sentence } from "../core/format.js";
import { useData } from "../core/hooks.js";
import { paths, runPath } from "../core/paths.js";
import { link, runLink, showing, versionLink } from "../core/route.js";
import { Occasion } from "../pages/triggers.js";
import { Commit, Download, LoadFault, Prose, Time } from "../parts/basics.js";
import { Drawing } from "../parts/drawing.js";
import { html } from "../vendor/libraries.js";

const DRAWN = 60;

const keyOf = ({ run_id, node_id, attempt }) => JSON.stringify([run_id, node_id, attempt]);

const attemptLink = ({ run_id, node_id, attempt }) =>
  link(`runs/${run_id}`, { ...showing(node_id), attempt: attempt || null });

/** @param {{ sources: Api["Source"][], runId?: string }} props */
const Sources = ({ sources, runId }) =>
  sources.map((source, n) => {
    const { run_id, node_id, output, parameter } = source;
    const ofRun = html`run <a href=${runLink(run_id)}>${run_id}</a>`;
    const what = node_id
      ? html`<a href=${attemptLink(source)}>${node_id}${output && `.${output}`}</a>`
      : parameter && html`the parameter <code>${parameter}</code>`;
    return html`${n > 0 && ", "}${what ? html`${what}${run_id !== runId && html` of ${ofRun}`}` : `run ${run_id}, which is gone`}`;
  });

function Value({ value }) {
  const digest = isArtifact(value) && value.uri?.match(/\/content\/([0-9a-f]{12})/)?.[1];
  return html`<code>${cut(inBrief(value), 200)}</code>${digest && html` <code class="muted" title="The digest of its content">${digest}</code>`}`;
}

const Fact = ({ name, children }) => html`<div><dt>${name}</dt><dd>${children}</dd></div>`;

/** @param {{ maker: Api["Maker"] }} props */
function MakerCard({ maker }) {
  const { run_id, node_id, cached_from } = maker;
  return html`<section class="card" aria-label="${node_id} of ${run_id}">
    <div class="heading">
      <h2><a href=${attemptLink(maker)}>${node_id}</a> <span class="muted">of run</span> <a href=${runLink(run_id)}>${run_id}</a></h2>
      ${maker.code && !cached_from && html`<div class="actions"><${Download} path=${runPath(run_id, "/files", { epoch: maker.epoch })}>Download its code<//></div>`}
    </div>
    <p class="facts">
      <${Time} at=${maker.finished_at} />${maker.attempt > 1 && html`<span>attempt ${maker.attempt}</span>`}
      ${maker.pipeline && html`<a href=${versionLink(maker.pipeline)}>${maker.pipeline}</a>`}
      ${maker.git && html`<${Commit} git=${maker.git} />`}
    </p>
    <dl class="values">
      ${cached_from && html`<${Fact} name="Cached from"><${Sources} sources=${[cached_from]} /><//>`}
      ${maker.approved_by && html`<${Fact} name="Approved by">${maker.approved_by}<//>`}
      ${maker.code && html`<${Fact} name="Code"><code>${cut(maker.code, 400)}</code><//>`}
      ${
        maker.inputs.length > 0 &&
        html`<${Fact} name="Inputs">${maker.inputs.map(
          ({ name, value, sources }) => html`<div>
        <code><b>${name}</b></code> = <${Value} value=${value} />${sources.length > 0 && html`<span class="muted"> from </span><${Sources} sources=${sources} runId=${run_id} />`}
      </div>`,
        )}<//>`
      }
      ${maker.after.length > 0 && html`<${Fact} name="After"><${Sources} sources=${maker.after} runId=${run_id} /><//>`}
      ${
        maker.ran_with.length > 0 &&
        html`<${Fact} name="Ran with">${maker.ran_with.map(
          ({ kind, name, digest }) => html`<div>
        <span class="muted">${kind}</span> <code>${name}</code> <code class="muted">${digest?.replace("sha256:", "").slice(0, 12) ?? "unknown"}</code>
      </div>`,
        )}<//>`
      }
    </dl>
  </section>`;
}

/** @param {Api["Maker"]} maker */
const asBox = (maker) => ({
  id: keyOf(maker),
  after: [
    ...maker.inputs.flatMap((each) => each.sources),
    ...maker.after,
    ...(maker.cached_from ? [maker.cached_from] : []),
  ].map(keyOf),
  name: maker.node_id,
  href: attemptLink(maker),
  title: `${maker.node_id} of run ${maker.run_id}`,
  class: maker.cached_from ? "" : "succeeded",
  body: html`<small>${maker.run_id}</small><small>${maker.cached_from ? "cached" : maker.git?.commit.slice(0, 8)}</small>`,
});

/** @param {TabProps} props */
export function Lineage({ run, query }) {
  const { data, error } = useData(
    paths.lineage(run.run_id, { node: query.of, name: query.output }),
    `${run.epoch} ${run.state}`,
    { exact: allNumbers },
  );
  if (!data) return html`<${LoadFault} error=${error} />`;
  const triggered = data.runs.filter((each) => each.trigger);
  return html`<div class="stack">
    <section class="card" aria-label="Output">
      <h2>What made ${data.node_id && `${data.node_id}.`}${data.output}</h2>
      <p><${Value} value=${data.value} />${data.sources.length > 0 && html`<span class="muted"> from </span><${Sources} sources=${data.sources} runId=${run.run_id} />`}</p>
      ${triggered.map((each) => html`<p>Run <a href=${runLink(each.run_id)}>${each.run_id}</a> was triggered by <${Occasion} of=${each.trigger} />.</p>`)}
      ${data.notes.map((note) => html`<p class="banner"><${Prose} text=${sentence(note)} />.</p>`)}
    </section>
    ${data.makers.length > 1 && data.makers.length <= DRAWN && html`<${Drawing} boxes=${data.makers.map(asBox).reverse()} />`}
    ${data.makers.map((maker) => html`<${MakerCard} key=${keyOf(maker)} maker=${maker} />`)}
  </div>`;
}
