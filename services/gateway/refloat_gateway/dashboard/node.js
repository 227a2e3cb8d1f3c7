// The side panel for one node: its state, attempts, log, inputs, outputs and manifest.
import { allNumbers, download, request, runPath, useAction, useClock, useData } from "./api.js";
import { Approval } from "./approval.js";
import { Fault, State, Time, asText, remark, sentence, stateOf, took } from "./parts.js";
import { changed, go, swap } from "./route.js";
import { hasRole } from "./session.js";
import { html, useEffect, useRef, useState } from "./vendor/libraries.js";

const LOG_CHARS = 300_000;
const VALUE_CHARS = 2000;

const isPath = (value) => (Array.isArray(value) ? value.length > 0 && value.every(isPath) : value?.type === "path" && "uri" in value);

export function Values({ values, onDownload }) {
  const entries = Object.entries(values);
  if (!entries.length) return html`<p class="muted">None.</p>`;
  return html`<dl class="values">${entries.map(([name, value]) => {
    const described = value?.metadata && Object.keys(value.metadata).length ? ` ${asText(value.metadata)}` : "";
    const text = !isPath(value) ? asText(value) : Array.isArray(value) ? `${value.length} paths` : `${value.source ?? value.uri ?? "no data"}${described}`;
    const long = text.length > VALUE_CHARS;
    return html`<dt>${name}</dt><dd>
      <code class=${isPath(value) ? "muted" : ""}>${long ? `${text.slice(0, VALUE_CHARS)}…` : text}</code>
      ${onDownload && (long || (isPath(value) && value.uri !== null)) && html`<button aria-label="Download ${name}" onClick=${onDownload(name)}>Download</button>`}
    </dd>`;
  })}</dl>`;
}

// While the attempt runs, this fetches the new bytes each second. It keeps only a long log's end.
function Log({ path, running }) {
  const [log, setLog] = useState({ text: "" });
  const place = useRef({ offset: 0, text: "", decoder: new TextDecoder(), reading: Promise.resolve() }).current;
  const view = useRef();
  const clock = useClock(running ? 1000 : 0);
  useEffect(() => {
    place.reading = place.reading.then(async () => {
      const reader = (await request(`${path}&offset=${place.offset}`)).body.getReader();
      for (let piece; view.current && !(piece = await reader.read()).done; ) {
        place.offset += piece.value.length;
        place.text = (place.text + place.decoder.decode(piece.value, { stream: true })).slice(-LOG_CHARS);
      }
      reader.cancel();
      const atEnd = view.current && view.current.scrollTop + view.current.clientHeight >= view.current.scrollHeight - 20;
      setLog({ text: place.text, read: true });
      if (atEnd) requestAnimationFrame(() => view.current?.scrollTo(0, view.current.scrollHeight));
    }).catch((error) => setLog({ text: place.text, error }));
  }, [clock, running]);
  // Remove colour codes, and what a progress bar has overwritten with a carriage return.
  const shown = log.text.replace(/\x1b\[[0-9;]*[A-Za-z]/g, "").replace(/^.*\r(?!\n|$)/gm, "");
  return html`<${Fault} error=${log.error} />
    ${log.text.length >= LOG_CHARS && html`<p class="muted">This is the end of it. <button onClick=${() => download(path)}>Download all</button></p>`}
    <pre class="log" ref=${view} tabindex="0" aria-label="Log">${shown || (log.read && html`<span class="muted">It has printed nothing.</span>`)}</pre>`;
}

function Manifest({ path, tick }) {
  const { data, error } = useData(path, tick);
  return data ? html`<pre class="log" tabindex="0">${JSON.stringify(data, null, 2)}</pre>` : html`<p class="muted">${error?.message}</p>`;
}

const Verdict = ({ failure, children }) => html`<div class="banner ${failure.verdict === "wait" ? "waiting" : "failed"}">
  <b>${sentence(failure.message)}</b><p>${failure.advice}</p>
  <p class="muted">Verdict ${failure.verdict}, by <code>${failure.rule}</code>${children}</p>
</div>`;

// Other runs take and return the pool, and this run has no event for that. So it asks by the clock.
function PoolWait({ path, node }) {
  const { data } = useData(path, useClock(2000));
  return html`<p class="banner waiting">${sentence((data?.waits_for === "pool" ? data : node).reason)}. <a href="#/pools">See the pools</a></p>`;
}

export function NodePanel({ run, query, tick, onRetry }) {
  const about = { node: query.node };
  const { data: node, error } = useData(runPath(run.run_id, "/node", about), tick, { exact: allNumbers });
  const [act, { error: failed }] = useAction();
  const panel = useRef();
  useEffect(() => {
    const opener = document.activeElement;
    panel.current.focus({ preventScroll: true });
    return () => setTimeout(() => document.activeElement === document.body && opener.focus({ preventScroll: true }));
  }, []);
  const closed = changed({ node: null, attempt: null, view: null });
  const attempt = node?.attempts.find((each) => each.number === +query.attempt) ?? node?.attempts.at(-1);
  const views = [...(attempt ? ["log"] : []), "inputs", "outputs", ...(attempt && run.backend === "kubernetes" ? ["manifest"] : [])];
  const view = views.includes(query.view) ? query.view : attempt ? "log" : "outputs";
  const record = (name) => runPath(run.run_id, name, { ...about, attempt: attempt.number });
  const save = (more) => (name) => act(() => download(runPath(run.run_id, "/output", { ...about, name, ...more })));
  // What is shown as the node's result is not repeated under the attempt that made it.
  const madeResult = attempt && attempt === node.attempts.at(-1) && !attempt.facts && !node.cached_from;
  const besides = Object.entries(attempt?.outputs ?? {}).filter(([name]) => !(madeResult && name in node.outputs));
  const salvaged = besides.length > 0;
  const live = ["pending", "running"].includes(run.state);
  const isRejected = node?.state === "failed" && node.approval?.approved === false;
  return html`<aside class="card panel" ref=${panel} tabindex="-1" aria-label="Node" onKeyDown=${(event) => event.key === "Escape" && go(closed)}>
    <div class="heading"><h2>${query.node}</h2><a class="button" href=${closed} aria-label="Close">✕</a></div>
    <${Fault} error=${error ?? failed} />
    ${node && html`
      <div class="toolbar">
        <span><${State} state=${stateOf(node)} /> <span class="muted">${remark(node)}</span></span>
        ${node.attempts.length > 1 && html`<select aria-label="Attempt" value=${attempt.number} onChange=${(event) => swap({ attempt: event.target.value })}>
          ${node.attempts.map((each) => html`<option value=${each.number}>Attempt ${each.number}, ${took(each.started_at, each.finished_at) || "not started"}</option>`)}
        </select>`}
        ${hasRole("runner") && live && node.state === "failed" && !node.tolerated && html`<button onClick=${() => onRetry({ only_nodes: [node.id] })}>Retry this node</button>`}
        ${hasRole("runner") && !live && node.state === "succeeded" && html`<button onClick=${() => onRetry({ from_nodes: [node.id] })}>Rerun from here</button>`}
      </div>
      ${node.cached_from && html`<p>Its result is from <a href="#/runs/${node.cached_from}">${node.cached_from}</a>.</p>`}
      ${node.wait && html`<${Verdict} failure=${node.wait}>, until <${Time} at=${node.until} /><//>`}
      ${attempt?.failure && html`<${Verdict} failure=${attempt.failure}>${attempt.budget?.limit > 0 && `; ${attempt.budget.spent} of ${attempt.budget.limit} retries used`}<//>`}
      ${node.waits_for === "pool" && html`<${PoolWait} path=${runPath(run.run_id, "/node", about)} node=${node} />`}
      ${node.waits_for === "sleep" && html`<p class="banner waiting">It sleeps until <${Time} at=${node.until} />.</p>`}
      ${node.approval && html`<${Approval} run=${run} node=${node} />`}
      ${node.reason && !node.wait && !node.waits_for && !attempt?.failure && !isRejected && html`<p class="muted">${sentence(node.reason)}.</p>`}
      ${node.until && !node.wait && !node.waits_for && html`<p class="muted">The next attempt is due at <${Time} at=${node.until} />.</p>`}
      <nav class="tabs" aria-label="Of the node">${views.map((name) => html`<a href=${changed({ view: name })} aria-current=${name === view}>${sentence(name)}</a>`)}</nav>
      ${view === "log" && html`<${Log} key=${attempt.number} path=${record("/logs")} running=${!attempt.finished_at} />`}
      ${view === "manifest" && html`<${Manifest} path=${record("/manifest")} tick=${node.state} />`}
      ${view === "inputs" && html`<${Values} values=${node.inputs} />`}
      ${view === "outputs" && html`
        ${(!salvaged || Object.keys(node.outputs).length > 0) && html`<${Values} values=${node.outputs} onDownload=${save()} />`}
        ${salvaged && html`<section aria-label="Outputs of attempt ${attempt.number}">
          <p class="muted">Attempt ${attempt.number} wrote these${attempt.facts ? " before it failed. They may be incomplete" : ", which are not part of the node's result"}.</p>
          <${Values} values=${Object.fromEntries(besides)} onDownload=${save({ attempt: attempt.number })} />
        </section>`}`}`}
  </aside>`;
}
