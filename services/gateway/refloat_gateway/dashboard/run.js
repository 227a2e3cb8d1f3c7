// A run's page: its state, the buttons that cancel, retry and delete it, and its tabs.
import { allNumbers, runPath, useChange, useClock, useData, useEvents } from "./api.js";
import { AwaitedApprovals } from "./approval.js";
import { Graph } from "./graph.js";
import { NodePanel, Values } from "./node.js";
import { Confirm, Fault, Problems, SourceText, State, Time, sentence, took } from "./parts.js";
import { RetryDialog } from "./retry.js";
import { changed, go, link, versionLink } from "./route.js";
import { hasRole, isTeam, session, shownProject } from "./session.js";
import { Timeline } from "./timeline.js";
import { Trials } from "./trials.js";
import { Occasion } from "./triggers.js";
import { html, useEffect, useState } from "./vendor/libraries.js";

const parentOf = (id) => id.replace(/(^|\/|\[)[^/[]*$/, "");

function Cause({ run, tick }) {
  const { cause } = run;
  const { data: node } = useData(cause.node_id && runPath(run.run_id, "/node", { node: cause.node_id }), tick);
  const tail = node?.attempts.at(-1)?.facts?.log_tail.trimEnd().split("\n").slice(-6).join("\n");
  const shown = cause.node_id && changed({ tab: null, in: parentOf(cause.node_id), node: cause.node_id, offset: null, state: null });
  return html`<section class="banner failed" aria-label="Root cause">
    <h2>${shown && html`<a href=${shown}>${cause.node_id}</a>: `}${cause.message}</h2>
    ${tail && html`<pre>${tail}</pre>`}
    <p><b>Fix:</b> ${cause.advice}</p>
    <p class="muted">Verdict ${cause.verdict}, by the rule <code>${cause.rule}</code></p>
  </section>`;
}

function Source({ run }) {
  const { data, error } = useData(runPath(run.run_id, "/source"), run.epoch);
  const faulty = new Set(run.problems.filter((each) => !each.file).map((each) => each.line));
  return html`<${Fault} error=${error} /><${SourceText} text=${data} faulty=${faulty} />`;
}

export function Run({ id, query, theme }) {
  const [tick, setTick] = useState(0);
  const [dialog, setDialog] = useState();
  const { data: run, error } = useData(runPath(id, "", { nodes: false }), tick, { exact: allNumbers });
  const cancel = useChange(`${run?.run_uid} ${run?.epoch}`);
  const remove = useChange(run?.run_uid);
  const refresh = () => setTick((n) => n + 1);
  useEvents(id, run?.seq, refresh);
  const live = run && ["pending", "running"].includes(run.state);
  useClock(live ? 1000 : 0);
  const { data: absences } = useData(live && `absences?role=scheduler&role=compiler&role=retry&role=executor.${run.backend}`, useClock(live ? 5000 : 0));
  // A link to a run need not name its project, but the links on its page depend on that.
  useEffect(() => void (run && run.project !== shownProject() && (session.project = run.project)), [run?.project]);
  if (!run) return html`<${Fault} error=${error} />`;

  const close = () => (setDialog(null), refresh());
  const tabs = run.state === "rejected" ? ["source"] : ["graph", "timeline", ...(run.searches.length ? ["trials"] : []), "values", "source"];
  const tab = tabs.includes(query.tab) ? query.tab : tabs[0];
  const shared = { run, query, tick, theme };
  return html`
    <div class="heading">
      <h1>${run.name || id}</h1>
      <span role="status"><${State} state=${run.state} /></span>
      <div class="actions" hidden=${!hasRole("runner")}>
        ${live && html`<button onClick=${() => setDialog({ kind: "cancel", epoch: run.epoch })}>Cancel</button>`}
        ${!live && (hasRole("admin") || run.submitted_by === session.caller.name) && html`<button onClick=${() => setDialog({ kind: "delete" })}>Delete</button>`}
        ${!live && html`<button class=${run.state === "succeeded" ? "" : "primary"} onClick=${() => setDialog({ kind: "retry" })}>Retry</button>`}
      </div>
    </div>
    <p class="facts">
      <code>${id}</code><${Time} at=${run.started_at} /><span>${took(run.started_at, run.finished_at)}</span><span>${run.backend}</span>
      ${isTeam() && run.submitted_by && html`<a href=${link("audit", { name: id })} title="See who did what">by ${run.submitted_by}</a>`}
      ${run.pipeline && html`<a href=${versionLink(run.pipeline)}>${run.pipeline}</a>`}
      ${run.trigger && html`<span>triggered by <${Occasion} of=${run.trigger} />${!run.trigger.source && html` for <${Time} at=${run.trigger.time} />`}</span>`}
      ${run.priority !== 0 && html`<span>priority ${run.priority}</span>`}
      ${run.epoch > 1 && html`<span>retried ${run.epoch === 2 ? "once" : `${run.epoch - 1} times`}</span>`}
    </p>
    <${Fault} error=${error} />
    ${absences?.map((text) => html`<p class="banner" role="alert">${sentence(text)}</p>`)}
    ${run.approvals > 0 && html`<${AwaitedApprovals} run=${run} tick=${tick} />`}
    ${run.cause && html`<${Cause} run=${run} tick=${run.epoch} />`}
    ${run.problems.length > 0 && html`<section class="banner failed"><h2>The pipeline was rejected, and nothing ran</h2><${Problems} problems=${run.problems} /></section>`}
    ${run.notes.map((note) => html`<p class="banner">${sentence(note.message)}.</p>`)}
    <nav class="tabs" aria-label="Views">
      ${tabs.map((name) => html`<a href=${changed({ tab: name, offset: null, state: null })} aria-current=${name === tab}>${sentence(name)}</a>`)}
    </nav>
    <div class="split">
      <section>
        ${tab === "graph" && html`<${Graph} ...${shared} />`}
        ${tab === "timeline" && html`<${Timeline} ...${shared} />`}
        ${tab === "trials" && html`<${Trials} ...${shared} />`}
        ${tab === "source" && html`<${Source} run=${run} />`}
        ${tab === "values" && html`<div class="card"><h2>Parameters</h2><${Values} values=${run.params} /><h2>Outputs</h2><${Values} values=${run.outputs} /></div>`}
      </section>
      ${query.node && html`<${NodePanel} key=${query.node} ...${shared} onRetry=${(options) => setDialog({ kind: "retry", options })} />`}
    </div>
    ${dialog?.kind === "retry" && html`<${RetryDialog} run=${run} options=${dialog.options} onClose=${close} />`}
    ${dialog?.kind === "cancel" && html`<${Confirm} title="Cancel the run" text="What is running is stopped. You can retry it later." onClose=${close}
      work=${() => cancel(runPath(id, "/cancel"), { if_epoch: dialog.epoch })} />`}
    ${dialog?.kind === "delete" && html`<${Confirm} title="Delete the run" text="Its logs and artifacts go too. This cannot be undone." onClose=${close}
      work=${() => remove(runPath(id), undefined, "DELETE").then(() => go("#/runs"))} />`}`;
}
