// The front page, which answers "what needs me?": approvals, failures by their cause, runs that
// nothing is running, and schedules that are late.
import { count, cut, pipelineOf, sentence, took, withoutTerminalCodes } from "../core/format.js";
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { changed, link, runLink, swap } from "../core/route.js";
import { isTeam, session } from "../core/session.js";
import { BriefTime, LoadFault, Prose, State } from "../parts/basics.js";
import { Advice } from "../run/node.js";
import { html } from "../vendor/libraries.js";
import { RunTable } from "./run_table.js";
import { NoRunsYet } from "./runs.js";
import { NothingFires } from "./triggers.js";

const SPANS = { 1: "24 hours", 7: "7 days", 30: "30 days" };
const RECENT = 8;

function Section({ title, shown, total, more, children }) {
  return (
    total > 0 &&
    html`<section aria-label=${title}>
    <h2>${title} <span class="tag">${total.toLocaleString()}</span></h2>
    ${children}
    ${total > shown && html`<p class="footnote"><span>${shown} are shown.</span>${more && html`<a href=${more}>See them all</a>`}</p>`}
  </section>`
  );
}

/** @param {{ approval: Api["WaitingApproval"] }} props */
const Approval = ({
  approval: { run, node_id, message, approvers, may_answer, since, until },
}) => html`<li class="waiting">
  <div>
    <b>${cut(message, 200) || node_id}</b>
    <p class="facts">
      <span>${pipelineOf(run)}</span><a href=${runLink(run.run_id)}>${run.run_id}</a>
      ${since && html`<span>waiting for ${took(since)}</span>`}${until && html`<span>until <${BriefTime} at=${until} /></span>`}
      ${approvers.length > 0 && html`<span>for ${approvers.join(", ")}</span>`}
    </p>
  </div>
  <a class="button ${may_answer ? "primary" : ""}" aria-label="${may_answer ? "Answer" : "See"} ${node_id} of ${run.run_id}" href=${runLink(run.run_id, node_id)}>${may_answer ? "Answer" : "See it"}</a>
</li>`;

/** @param {{ group: Api["FailureGroup"] }} props */
function Failures({ group: { cause, last_line, count: runCount, pipelines, runs, has_passed } }) {
  const [latest] = runs;
  const names = pipelines.slice(0, 3).join(", ") + (pipelines.length > 3 ? ` and ${pipelines.length - 3} more` : "");
  return html`<li class=${has_passed ? "" : "failed"}>
    <div>
      <b>${cause?.node_id && `${cause.node_id}: `}${cause ? withoutTerminalCodes(cause.message) : "The cause is on the run's page"}</b>
      ${last_line && html`<pre>${withoutTerminalCodes(last_line)}</pre>`}
      ${cause && !has_passed && html`<p><${Advice} text=${cause.advice} runId=${latest.run_id} nodeId=${cause.node_id} /></p>`}
      <p class="facts">
        ${names && html`<span>${names}</span>`}${cause && html`<span>${cause.verdict}, <code>${cause.rule}</code></span>`}<span>last <${BriefTime} at=${latest.finished_at} /></span>
        ${has_passed && html`<${State} state="succeeded" label="a later run succeeded" />`}
      </p>
      <p class="facts">
        ${runs.map((run) => html`<a href=${runLink(run.run_id, run.cause?.node_id)}>${run.run_id}</a>`)}
        ${runCount > runs.length && html`<a class="muted" href=${link("runs", { state: latest.state, name: pipelines.length === 1 ? pipelines[0] : null })}>and ${(runCount - runs.length).toLocaleString()} more</a>`}
      </p>
    </div>
    <span class="tally">${count(runCount, "run")}</span>
  </li>`;
}

/** @param {{ trouble: Api["TriggerTrouble"] }} props */
const Trigger = ({
  trouble: { pipeline, trigger, state, time, reason, run_id },
}) => html`<li class=${state === "failed" ? "failed" : "waiting"}>
  <div>
    <b><a href=${link(`pipelines/${pipeline}`)}>${pipeline}</a> ${{ late: `is ${took(time)} late`, skipped: "skipped its last time", failed: "could not start its run" }[state]}</b>
    <p><${Prose} text=${sentence(reason)} />${run_id && html`: <a href=${runLink(run_id)}>${run_id}</a>`}</p>
    <p class="facts"><span>${trigger}</span><span>due <${BriefTime} at=${time} /></span></p>
  </div>
</li>`;

function Totals({ states, approvals, by, since }) {
  const tile = (label, number, tone, query) =>
    html`<a class="card ${number ? tone : ""}" href=${link("runs", { ...query, by })}><b>${number.toLocaleString()}</b><span>${label}</span></a>`;
  return html`<nav class="totals" aria-label="Totals">
    ${tile("under way", states.running ?? 0, "running", { state: "running" })}
    ${tile("to approve", approvals, "waiting", { waiting: true })}
    ${tile("failed", states.failed ?? 0, "failed", { state: "failed", since })}
    ${tile("succeeded", states.succeeded ?? 0, "succeeded", { state: "succeeded", since })}
  </nav>`;
}

/** @param {{ query: Query }} props */
export function Home({ query }) {
  const tick = useClock(5000);
  const days = Object.keys(SPANS).find((each) => each === query.days) ?? "7";
  const by = query.mine ? session.caller.name : undefined;
  const { earlier: data, error } = useData(paths.attention({ days, by }), tick);
  const { earlier: recent } = useData(paths.runs({ by, sort: "-started", limit: RECENT }), tick);
  const { data: halted } = useData(Boolean(data?.totals.halted) && paths.halted(), tick);
  const list = (items, Item, prop) =>
    html`<ul class="card flush items">${items.map((item) => html`<${Item} ...${{ [prop]: item }} />`)}</ul>`;
  const section = (key, title, more, body) =>
    data &&
    html`<${Section} title=${title} shown=${data[key].length} total=${data.totals[key]} more=${more}>${body}<//>`;
  return html`
    <div class="heading">
      <h1>What needs you</h1>
      <div class="actions">
        ${isTeam() && html`<label><input type="checkbox" checked=${Boolean(by)} onChange=${() => swap({ mine: by ? null : "true" })} /> Only my runs</label>`}
        <nav class="chips" aria-label="Span of time">${Object.entries(SPANS).map(([each, label]) => html`<a href=${changed({ days: each })} aria-current=${each === days}>${label}</a>`)}</nav>
      </div>
    </div>
    <${LoadFault} error=${error} />
    ${
      data &&
      html`<div class="stack spaced">
      <${Totals} states=${data.states} approvals=${data.totals.approvals} by=${by} since=${data.since} />
      ${
        recent?.total !== 0 &&
        Object.values(data.totals).every((total) => !total) &&
        html`<p class="card calm">
        <${State} state="succeeded" label="Nothing needs you." /> No run has failed in ${SPANS[days]}, no approval waits, and no schedule is late.
      </p>`
      }
      ${section("approvals", "Approvals", link("runs", { waiting: true }), list(data.approvals, Approval, "approval"))}
      ${section("halted", "Runs that nothing is running", link("runs", { state: "running" }), html`<${RunTable} runs=${data.halted} halted=${halted} />`)}
      ${section("triggers", "Late schedules and failed triggers", link("pipelines"), html`<${NothingFires} />${list(data.triggers, Trigger, "trouble")}`)}
      ${section("failures", "Causes of failure", link("runs", { by }), list(data.failures, Failures, "group"))}
      ${recent?.total === 0 && !by && html`<${NoRunsYet} />`}
      ${recent && recent.runs.length > 0 && html`<section aria-label="Latest runs"><h2>Latest runs</h2><${RunTable} runs=${recent.runs} halted=${halted} /></section>`}
    </div>`
    }`;
}
