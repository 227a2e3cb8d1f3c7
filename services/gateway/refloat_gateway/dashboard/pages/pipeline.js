// A stored pipeline's page: its trends, triggers, runs and versions, and its buttons.
import { allNumbers } from "../core/api.js";
import { sentence } from "../core/format.js";
import { useAction, useChange, useClock, useData } from "../core/hooks.js";
import { paths, pipelinePath } from "../core/paths.js";
import { changed, link } from "../core/route.js";
import { hasRole } from "../core/session.js";
import { BackfillDialog, EventDialog, RunDialog } from "../forms/starting.js";
import { Values } from "../outputs/values.js";
import { Commit, Fault, LoadFault, SourceText, State, Tabs, Time } from "../parts/basics.js";
import { Confirm } from "../parts/dialogs.js";
import { Notice, goWithNotice, noticeOf, useNotice } from "../parts/notice.js";
import { html, useState } from "../vendor/libraries.js";
import { RunList } from "./runs.js";
import { Trends } from "./trends.js";
import { Firings, NothingFires, Triggers } from "./triggers.js";

const TABS = ["overview", "runs", "versions"];

/** @param {{ stored: Api["StoredPipeline"], chosen: string, onRun: (version: string) => void }} props */
function Versions({ stored, chosen, onRun }) {
  const { data, error } = useData(paths.pipelineSource(stored.name, chosen));
  const params = stored.versions.find((each) => `${each.number}` === chosen)?.params ?? {};
  return html`<div class="versions">
    <div class="card flush"><table aria-label="Versions">
      <thead><tr><th>Version</th><th>Deployed</th><th>By</th><th>From</th></tr></thead>
      <tbody>${stored.versions.map(
        ({ number, deployed_at, by, git }) => html`<tr key=${number} aria-current=${`${number}` === chosen}>
        <td><a href=${changed({ version: number })}>${stored.name}@${number}</a></td><td><${Time} at=${deployed_at} /></td><td>${by}</td><td class="muted">${git && html`<${Commit} git=${git} />`}</td>
      </tr>`,
      )}</tbody>
    </table></div>
    <section aria-label="Version">
      <div class="heading"><h2>${stored.name}@${chosen}</h2>${data !== undefined && hasRole("runner") && html`<div class="actions"><button onClick=${() => onRun(chosen)}>Run this version</button></div>`}</div>
      <${LoadFault} error=${error} />
      ${Object.keys(params).length > 0 && html`<div class="card"><h2>Deployed with</h2><${Values} values=${params} /></div>`}
      ${data !== undefined && html`<${SourceText} text=${data} />`}
    </section>
  </div>`;
}

/** @param {{ name: string, query: Query }} props */
export function Pipeline({ name, query }) {
  const [changes, setChanges] = useState(0);
  const tick = useClock(2000) + changes;
  const { data: stored, error } = useData(paths.pipeline(name), tick, { exact: allNumbers });
  const [dialog, setDialog] = useState(
    /** @type {{ kind: string, pipeline?: string, event?: string } | null} */ (null),
  );
  const [notice, setNotice] = useNotice(`pipelines/${name}`);
  const [act, { busy, error: failed }] = useAction(stored?.paused);
  const toggle = useChange(stored?.paused);
  const remove = useChange();
  if (!stored) return html`<${LoadFault} error=${error} />`;

  const close = () => setDialog(null);
  function done(said) {
    close();
    setNotice(said);
    setChanges((n) => n + 1);
  }
  const run = (version) => setDialog({ kind: "run", pipeline: `${name}@${version}` });
  const [verb, past] = stored.paused ? ["unpause", "Unpaused"] : ["pause", "Paused"];
  const zones = [
    ...new Set(stored.triggers.filter((each) => ["cron", "every"].includes(each.kind)).map((each) => each.timezone)),
  ];
  const tab = TABS.find((each) => each === query.tab) ?? TABS[0];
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
    <${LoadFault} error=${error} /><${Fault} error=${failed} />
    <${Notice} notice=${notice} onClose=${() => setNotice(undefined)} />
    ${stored.triggers.length > 0 && html`<${NothingFires} />`}
    <${Tabs} label="Views" names=${TABS} chosen=${tab} linkTo=${(each) => link(`pipelines/${name}`, { tab: each })} />
    ${tab === "overview" && html`<${Trends} filters=${{ pipeline: name }} />`}
    ${
      tab === "overview" &&
      (stored.triggers.length === 0
        ? html`<p class="card empty">It has no triggers, so it runs only when someone starts it.</p>`
        : html`
      <${Triggers} triggers=${stored.triggers} paused=${stored.paused} onSend=${(event) => setDialog({ kind: "event", event })} />
      <section class="spaced">
        <h2>Firings</h2>
        ${stored.firings.length > 0 ? html`<${Firings} firings=${stored.firings} />` : html`<p class="card empty">No trigger has fired yet.</p>`}
      </section>`)
    }
    ${tab === "runs" && html`<${RunList} query=${query} pipeline=${name} />`}
    ${tab === "versions" && html`<${Versions} stored=${stored} chosen=${query.version || `${stored.version}`} onRun=${run} />`}
    ${dialog?.kind === "run" && html`<${RunDialog} pipeline=${dialog.pipeline} onClose=${close} />`}
    ${dialog?.kind === "backfill" && html`<${BackfillDialog} name=${name} zones=${zones} onClose=${close} onDone=${done} />`}
    ${dialog?.kind === "event" && html`<${EventDialog} name=${dialog.event} onClose=${close} onDone=${done} />`}
    ${
      dialog?.kind === "undeploy" &&
      html`<${Confirm} title="Undeploy ${name}" text="Its triggers stop, and all its versions are removed. Its runs stay. This cannot be undone." onClose=${close}
      work=${async () => goWithNotice("pipelines", noticeOf(await remove(pipelinePath(name), undefined, "DELETE"), `Undeployed ${name}.`))} />`
    }`;
}
