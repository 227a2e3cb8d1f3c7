// A stored pipeline's page: its triggers and firings, its runs, its versions, and its buttons.
import { address, allNumbers, pipelinePath, useAction, useChange, useClock, useData } from "./api.js";
import { Values } from "./node.js";
import { Notice, goWithNotice, noticeOf, useNotice } from "./notice.js";
import { Confirm, Fault, SourceText, State, Time, sentence } from "./parts.js";
import { changed, link } from "./route.js";
import { RunTable } from "./runs.js";
import { hasRole } from "./session.js";
import { BackfillDialog, EventDialog, RunDialog } from "./starting.js";
import { Firings, NothingFires, Triggers } from "./triggers.js";
import { html, useState } from "./vendor/libraries.js";

const TABS = ["triggers", "runs", "versions"];

function ItsRuns({ name, tick }) {
  const { data, error } = useData(address("runs", { pipeline: name }), tick);
  return html`<${Fault} error=${error} />
    ${data?.runs.length === 0 && html`<p class="card empty">${data.next ? "None among the most recent runs." : "It has no runs."}</p>`}
    ${data?.runs.length > 0 && html`<${RunTable} runs=${data.runs} />`}
    ${data?.next && html`<nav class="pager" aria-label="Pages"><a class="button" href=${link("runs", { pipeline: name, cursor: data.next })}>Older</a></nav>`}`;
}

function Versions({ stored, chosen, onRun }) {
  const { data, error } = useData(pipelinePath(stored.name, "/source", { version: chosen }));
  const params = stored.versions.find((each) => `${each.number}` === chosen)?.params ?? {};
  return html`<div class="versions">
    <div class="card flush"><table aria-label="Versions">
      <thead><tr><th>Version</th><th>Deployed</th><th>By</th><th>Back end</th></tr></thead>
      <tbody>${stored.versions.map(({ number, deployed_at, by, backend }) => html`<tr key=${number} aria-current=${`${number}` === chosen}>
        <td><a href=${changed({ version: number })}>${stored.name}@${number}</a></td><td><${Time} at=${deployed_at} /></td><td>${by}</td><td class="muted">${backend}</td>
      </tr>`)}</tbody>
    </table></div>
    <section aria-label="Version">
      <div class="heading"><h2>${stored.name}@${chosen}</h2>${data !== undefined && html`<div class="actions"><button onClick=${() => onRun(chosen)}>Run this version</button></div>`}</div>
      <${Fault} error=${error} />
      ${Object.keys(params).length > 0 && html`<div class="card"><h2>Deployed with</h2><${Values} values=${params} /></div>`}
      ${data !== undefined && html`<${SourceText} text=${data} />`}
    </section>
  </div>`;
}

export function Pipeline({ name, query }) {
  const [changes, setChanges] = useState(0);
  const tick = useClock(2000) + changes;
  const { data: stored, error } = useData(pipelinePath(name), tick, { exact: allNumbers });
  const [dialog, setDialog] = useState();
  const [notice, setNotice] = useNotice(`pipelines/${name}`);
  const [act, { busy, error: failed }] = useAction();
  const toggle = useChange(stored?.paused);
  const remove = useChange();
  if (!stored || error?.code === "not_found") return html`<${Fault} error=${error} />`;

  const close = () => setDialog(null);
  const done = (said) => (close(), setNotice(said), setChanges((n) => n + 1));
  const run = (version) => setDialog({ kind: "run", pipeline: `${name}@${version}` });
  const [verb, past] = stored.paused ? ["unpause", "Unpaused"] : ["pause", "Paused"];
  const zones = [...new Set(stored.triggers.filter((each) => ["cron", "every"].includes(each.kind)).map((each) => each.timezone))];
  const tab = TABS.includes(query.tab) ? query.tab : TABS[0];
  const [latest] = stored.versions;
  return html`
    <div class="heading">
      <h1>${name}</h1>
      ${stored.paused && html`<${State} state="paused" />`}
      <div class="actions" hidden=${!hasRole("runner")}>
        <button onClick=${() => setDialog({ kind: "undeploy" })}>Undeploy</button>
        ${zones.length > 0 && html`<button onClick=${() => setDialog({ kind: "backfill" })}>Backfill</button>`}
        <button disabled=${busy} onClick=${act(async () => done(noticeOf(await toggle(pipelinePath(name, `/${verb}`)), `${past} ${name}.`)))}>${sentence(verb)}</button>
        <button class="primary" onClick=${() => run(stored.version)}>Run</button>
      </div>
    </div>
    <p class="facts"><span>version ${stored.version}</span><span>deployed <${Time} at=${latest.deployed_at} />${latest.by && ` by ${latest.by}`}</span><span>${latest.backend}</span></p>
    <${Fault} error=${error ?? failed} />
    <${Notice} notice=${notice} />
    ${stored.triggers.length > 0 && html`<${NothingFires} />`}
    <nav class="tabs" aria-label="Views">${TABS.map((each) => html`<a href=${changed({ tab: each, version: null })} aria-current=${each === tab}>${sentence(each)}</a>`)}</nav>
    ${tab === "triggers" && (stored.triggers.length === 0 ? html`<p class="card empty">It has no triggers, so it runs only when someone starts it.</p>` : html`
      <${Triggers} triggers=${stored.triggers} paused=${stored.paused} onSend=${(event) => setDialog({ kind: "event", event })} />
      <section class="spaced">
        <h2>Firings</h2>
        ${stored.firings.length > 0 ? html`<${Firings} firings=${stored.firings} />` : html`<p class="card empty">No trigger has fired yet.</p>`}
      </section>`)}
    ${tab === "runs" && html`<${ItsRuns} name=${name} tick=${tick} />`}
    ${tab === "versions" && html`<${Versions} stored=${stored} chosen=${query.version || `${stored.version}`} onRun=${run} />`}
    ${dialog?.kind === "run" && html`<${RunDialog} pipeline=${dialog.pipeline} onClose=${close} />`}
    ${dialog?.kind === "backfill" && html`<${BackfillDialog} name=${name} zones=${zones} onClose=${close} onDone=${done} />`}
    ${dialog?.kind === "event" && html`<${EventDialog} name=${dialog.event} onClose=${close} onDone=${done} />`}
    ${dialog?.kind === "undeploy" && html`<${Confirm} title="Undeploy ${name}" text="Its triggers stop, and all its versions are removed. Its runs stay. This cannot be undone." onClose=${close}
      work=${async () => goWithNotice("pipelines", noticeOf(await remove(pipelinePath(name), undefined, "DELETE"), `Undeployed ${name}.`))} />`}`;
}
