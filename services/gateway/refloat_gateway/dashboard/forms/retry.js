// The Retry dialog, where the user can change parameters and see a forecast of what would run.
import { post } from "../core/api.js";
import { count, sentence } from "../core/format.js";
import { useData } from "../core/hooks.js";
import { paths, runPath } from "../core/paths.js";
import { Fault, Prose } from "../parts/basics.js";
import { Dialog } from "../parts/dialogs.js";
import { html, useState } from "../vendor/libraries.js";
import { TextField } from "./fields.js";
import { useMemory } from "./memory.js";
import { PipelineForm } from "./pipeline_form.js";

const ROWS = 200;
const ACTIONS = { run: "runs", undecided: "may run", keep: "is kept", skip: "is skipped" };

/** @param {Api["Forecast"][]} entries */
function tally(entries) {
  const known = entries.reduce((sum, each) => sum + (each.tasks ?? 1), 0).toLocaleString();
  return entries.some((each) => each.tasks === null) ? `${known} or more` : known;
}

/** @param {{ forecast: Api["Forecast"][] }} props */
function Preview({ forecast }) {
  const [shown, setShown] = useState(ROWS);
  const groups = Object.keys(ACTIONS).map((action) => forecast.filter((each) => each.action === action));
  const [runs, undecided, kept] = groups.map(tally);
  const inside = ({ tasks }) =>
    tasks !== 1 &&
    html` <small>${tasks === null ? "a number of tasks that is not known yet" : count(tasks, "task")}</small>`;
  return html`<p><b>${runs} to run</b>, ${kept} kept${groups[1].length > 0 && `, ${undecided} depending on what those produce`}.</p>
    <div class="preview" tabindex="0" role="group" aria-label="What would run"><table><tbody>${groups
      .flat()
      .slice(0, shown)
      .map(
        (each) => html`<tr>
      <td><code>${each.node_id}</code>${inside(each)}</td><td class="forecast ${each.action}">${ACTIONS[each.action]}</td><td class="muted"><${Prose} text=${each.reason} /></td>
    </tr>`,
      )}</tbody></table></div>
    ${
      forecast.length > shown &&
      html`<p class="muted">
      These are ${shown.toLocaleString()} of ${forecast.length.toLocaleString()} rows. <button type="button" class="link" onClick=${() => setShown(shown * 5)}>Show more</button>
    </p>`
    }`;
}

const show = ({ changes, forecast }) => html`
  ${changes && html`<p class="banner waiting"><${Prose} text=${sentence(changes)} /></p>`}
  <${Preview} forecast=${forecast} />`;

const label = (result) => (result?.changes ? "Retry with the code as submitted" : "Retry now");

/** @param {{ run: Api["RunOverview"], options?: { from_nodes?: string[], only_nodes?: string[] }, onClose: () => void }} props */
export function RetryDialog({ run, options = {}, onClose }) {
  // `run` keeps changing while the dialog is open. The retry is for the epoch that the user saw.
  const [seen] = useState(run);
  const memory = useMemory(["retry", seen.run_uid, seen.epoch, options]);
  const isRejected = seen.state === "rejected";
  const { data: original, error } = useData(isRejected && paths.source(seen.run_id));
  const path = runPath(seen.run_id, "/retry");

  async function check({ code, params }) {
    const body = { ...options, ...code, params, trials: memory.given("trials"), if_epoch: seen.epoch };
    const preview = async (body) => ({ ...(await post(path, { ...body, dry_run: true })), body, valid: true });
    return preview(body).catch(async (error) => {
      if (error.code !== "changed") throw error;
      return { ...(await preview({ ...body, as_submitted: true })), changes: error.message };
    });
  }

  const wasRetried = run.epoch !== seen.epoch || run.run_uid !== seen.run_uid;
  const title = options.from_nodes ? `Rerun from ${options.from_nodes}` : `Retry ${options.only_nodes ?? "the run"}`;
  const hasTrials = !options.only_nodes && seen.searches.length > 0;
  return html`<${Dialog} title=${title} onClose=${onClose}>
    <${Fault} error=${error} />
    ${
      (!isRejected || original !== undefined) &&
      html`
      <${PipelineForm} memory=${memory} runId=${seen.run_id} original=${original} withFields=${!options.only_nodes} subject=${run.state}
        obstacle=${wasRetried && "The run has been retried since this dialog was opened. Go back to see how it stands."}
        check=${check} show=${show} label=${label} send=${(change, body) => change(path, body).then(onClose)} onBack=${onClose}>
        ${hasTrials && html`<${TextField} label="Trials in all" inputmode="numeric" placeholder="as before" ...${memory.bind("trials")} />`}
      <//>`
    }
  <//>`;
}
