// A run's page: its state, what holds it up or has failed it, its buttons, and its tabs.
import { allNumbers, post } from "../core/api.js";
import { pipelineOf, sentence, took, withoutTerminalCodes } from "../core/format.js";
import { useAction, useChange, useClock, useData, useEvents } from "../core/hooks.js";
import { paths, runPath } from "../core/paths.js";
import { changed, go, link, runLink, versionLink } from "../core/route.js";
import { hasRole, isTeam, session, shownProject } from "../core/session.js";
import { AwaitedApprovals } from "../forms/approval.js";
import { RetryDialog } from "../forms/retry.js";
import { Labels } from "../pages/run_table.js";
import { Occasion } from "../pages/triggers.js";
import {
  Commit,
  Download,
  Fault,
  LoadFault,
  Problems,
  Prose,
  RunState,
  SourceText,
  Tabs,
  Time,
} from "../parts/basics.js";
import { Confirm } from "../parts/dialogs.js";
import { html, useEffect, useState } from "../vendor/libraries.js";
import { Graph } from "./graph.js";
import { Lineage } from "./lineage.js";
import { Advice, NodePanel } from "./node.js";
import { IsInterrupted } from "./node_state.js";
import { Results } from "./results.js";
import { Timeline } from "./timeline.js";
import { Trials } from "./trials.js";

/** @param {{ run: Api["RunOverview"], cause: Api["Cause"] }} props */
function Cause({ run, cause }) {
  const { data: node } = useData(cause.node_id ? paths.node(run.run_id, cause.node_id) : null, run.epoch);
  const tail = withoutTerminalCodes(node?.attempts.at(-1)?.facts?.log_tail ?? "").trimEnd();
  return html`<section class="banner failed" aria-label="Root cause">
    <h2>${cause.node_id && html`<a href=${runLink(run.run_id, cause.node_id)}>${cause.node_id}</a>: `}${withoutTerminalCodes(cause.message)}</h2>
    ${tail && html`<pre>${tail.split("\n").slice(-6).join("\n")}</pre>`}
    <p><b>Fix:</b> <${Advice} text=${cause.advice} runId=${run.run_id} nodeId=${cause.node_id} /></p>
    <p class="muted">Verdict ${cause.verdict}, by the rule <code>${cause.rule}</code></p>
  </section>`;
}

/** @param {TabProps} props */
function Source({ run }) {
  const { data, error } = useData(paths.source(run.run_id), run.epoch);
  const faulty = new Set(run.problems.filter((each) => !each.file).map((each) => each.line));
  return html`<div class="toolbar">
      <span class="muted">The pipeline as it was ${run.epoch > 1 ? "last retried" : "submitted"}. The download has its files too.</span>
      <${Download} path=${runPath(run.run_id, "/files")}>Download the code<//>
    </div>
    <${LoadFault} error=${error} /><${SourceText} text=${data} faulty=${faulty} />`;
}

const TABS = { graph: Graph, results: Results, timeline: Timeline, trials: Trials, lineage: Lineage, source: Source };

/** @param {{ run: Api["RunOverview"], isHalted: boolean }} props */
const Facts = ({ run, isHalted }) => html`<p class="facts">
  <code>${run.run_id}</code><${Time} at=${run.started_at} />${!isHalted && html`<span>${took(run.started_at, run.finished_at)}</span>`}<span>${run.backend}</span>
  ${isTeam() && run.submitted_by && html`<a href=${link("audit", { name: run.run_id })} title="See who did what">by ${run.submitted_by}</a>`}
  ${run.pipeline && html`<a href=${versionLink(run.pipeline)}>${run.pipeline}</a>`}
  ${run.revised_from && html`<a href=${versionLink(run.revised_from)}>revised from ${run.revised_from}</a>`}
  ${run.git && html`<${Commit} git=${run.git} />`}
  ${run.trigger && html`<span>triggered by <${Occasion} of=${run.trigger} />${!run.trigger.source && html` for <${Time} at=${run.trigger.time} />`}</span>`}
  ${run.priority !== 0 && html`<span>priority ${run.priority}</span>`}
  ${run.epoch > 1 && html`<span>retried ${run.epoch === 2 ? "once" : `${run.epoch - 1} times`}</span>`}
  <${Labels} labels=${run.labels} />
</p>`;

/** @param {{ run: Api["RunOverview"], dialog: { kind: string, epoch?: number, options?: object }, onClose: () => void }} props */
function RunDialog({ run, dialog, onClose }) {
  const change = useChange();
  const cancel = () => change(runPath(run.run_id, "/cancel"), { if_epoch: dialog.epoch });
  // If somebody else has cancelled it meanwhile, this cancel would be the one that stops `finally`.
  const cancelOnce = async () => (run.cancelling && !change.isInDoubt()) || cancel();
  const remove = () => change(runPath(run.run_id), undefined, "DELETE").then(() => go("#/runs"));
  const confirmations = {
    cancel: {
      title: "Cancel the run",
      text: "What is running is stopped, and its finally tasks then run. You can retry it later.",
      work: cancelOnce,
    },
    stop: {
      title: "Stop the clean-up too",
      text: "Its finally tasks are stopped, or never start. What they would have removed stays behind.",
      work: cancel,
    },
    delete: { title: "Delete the run", text: "Its logs and artifacts go too. This cannot be undone.", work: remove },
  };
  if (dialog.kind === "retry") return html`<${RetryDialog} run=${run} options=${dialog.options} onClose=${onClose} />`;
  return html`<${Confirm} ...${confirmations[dialog.kind]} onClose=${onClose} />`;
}

/** @param {{ id: string, query: Query }} props */
export function Run({ id, query }) {
  const [tick, setTick] = useState(0);
  const [dialog, setDialog] = useState(/** @type {object | null} */ (null));
  const { data: run, error } = useData(paths.run(id), tick, { exact: allNumbers });
  const refresh = () => setTick((n) => n + 1);
  useEvents(id, run?.seq, refresh);
  // Without a run there are no events to say when to ask again.
  const againTick = useClock(error && !run && error.code !== "not_found" ? 3000 : 0);
  useEffect(() => void (againTick && refresh()), [againTick]);
  const isLive = run !== undefined && !run.finished_at;
  const slowTick = Math.floor(useClock(isLive ? 1000 : 0) / 3);
  const { data: absences } = useData(
    isLive && paths.absences(["scheduler", "compiler", "retry", `executor.${run.backend}`]),
    slowTick,
  );
  const { data: allHalted } = useData(isLive && paths.halted(), `${slowTick} ${tick}`);
  const halted = allHalted && Object.hasOwn(allHalted, id) ? allHalted[id] : undefined;
  const [act, { busy, error: refusal }] = useAction(halted);
  // A link to a run need not name its project, but the links on its page depend on that.
  useEffect(() => void (run && run.project !== shownProject() && (session.project = run.project)), [run?.project]);
  if (!run) return html`<${LoadFault} error=${error} />${error && html`<p><a href="#/runs">See the runs</a></p>`}`;

  function closeDialog() {
    setDialog(null);
    refresh();
  }
  const offered = { trials: run.searches.length > 0, lineage: Boolean(query.output) };
  const tabs = run.state === "rejected" ? ["source"] : Object.keys(TABS).filter((name) => offered[name] ?? true);
  const tab = tabs.find((name) => name === query.tab) ?? tabs[0];
  const shared = { run, query, tick };
  const button = (kind, label, style = "") =>
    html`<button class=${style} onClick=${() => setDialog({ kind, epoch: run.epoch })}>${label}</button>`;
  const name = pipelineOf(run);
  return html`
    <div class="heading">
      <h1>${name ? html`<a class="plain" href=${link("runs", { name })} title="See all its runs">${run.name || name}</a>` : id}</h1>
      <span role="status"><${RunState} run=${run} halted=${halted} /></span>
      <div class="actions" hidden=${!hasRole("runner")}>
        ${isLive && (run.cancelling ? button("stop", "Stop the clean-up") : button("cancel", "Cancel"))}
        ${halted === "interrupted" && html`<button class="primary" disabled=${busy} onClick=${act(() => post(runPath(id, "/continue")).then(refresh))}>Retry</button>`}
        ${!isLive && (hasRole("admin") || run.submitted_by === session.caller.name) && button("delete", "Delete")}
        ${!isLive && button("retry", "Retry", run.state === "succeeded" ? "" : "primary")}
      </div>
    </div>
    <${Facts} run=${run} isHalted=${Boolean(halted)} />
    <${LoadFault} error=${error} /><${Fault} error=${refusal} />
    ${halted === "interrupted" && html`<p class="banner waiting">Nothing is running it, because the command that did has ended. Retry makes it go on from where it was.</p>`}
    ${run.cancelling && html`<p class="banner waiting">It has been cancelled. It ends once its tasks have stopped, and any <code>finally</code> tasks have run.</p>`}
    ${absences?.map((text) => html`<p class="banner waiting" role="alert"><${Prose} text=${sentence(text)} /></p>`)}
    ${run.approvals > 0 && html`<${AwaitedApprovals} run=${run} tick=${tick} />`}
    ${run.cause && html`<${Cause} run=${run} cause=${run.cause} />`}
    ${run.problems.length > 0 && html`<section class="banner failed"><h2>The pipeline was rejected, and nothing ran</h2><${Problems} problems=${run.problems} /></section>`}
    ${run.notes.map((note) => html`<p class="banner"><${Prose} text=${sentence(note.message)} />.</p>`)}
    <${Tabs} label="Views" names=${tabs} chosen=${tab} linkTo=${(each) => changed({ tab: each, offset: null, state: null })} />
    <${IsInterrupted.Provider} value=${halted === "interrupted"}><div class="split">
      <section><${TABS[tab]} ...${shared} /></section>
      ${query.node && html`<${NodePanel} key=${query.node} nodeId=${query.node} ...${shared} onRetry=${(options) => setDialog({ kind: "retry", options })} />`}
    </div><//>
    ${dialog && html`<${RunDialog} run=${run} dialog=${dialog} onClose=${closeDialog} />`}`;
}
