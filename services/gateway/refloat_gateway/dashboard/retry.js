// The Retry dialog, where the user can change parameters and see a forecast of what would run.
import { post, runPath, useChange, useData } from "./api.js";
import { PipelineForm } from "./form.js";
import { Dialog, Fault, sentence } from "./parts.js";
import { html, useState } from "./vendor/libraries.js";

const MAX_ROWS = 200;
const ACTIONS = { run: "runs", undecided: "may run", keep: "is kept", skip: "is skipped" };

function Preview({ forecast }) {
  const groups = Object.keys(ACTIONS).map((action) => forecast.filter((each) => each.action === action));
  const [runs, undecided, kept] = groups.map((group) => group.length.toLocaleString());
  return html`<p><b>${runs} to run</b>, ${kept} kept${groups[1].length > 0 && `, ${undecided} depending on what those produce`}.</p>
    <div class="preview" tabindex="0"><table><tbody>${groups.flat().slice(0, MAX_ROWS).map((each) => html`<tr>
      <td><code>${each.node_id}</code></td><td class="forecast ${each.action}">${ACTIONS[each.action]}</td><td class="muted">${each.reason}</td>
    </tr>`)}</tbody></table></div>`;
}

const show = ({ changes, forecast }) => html`
  ${changes && html`<p class="banner waiting">${sentence(changes)}</p>`}
  <${Preview} forecast=${forecast} />`;

const label = (result) => (result?.changes ? "Retry with the code as submitted" : "Retry now");

export function RetryDialog({ run, options = {}, onClose }) {
  // `run` keeps changing while the dialog is open. The retry is for the epoch that the user saw.
  const [seen] = useState(run);
  const [trials, setTrials] = useState("");
  const isRejected = seen.state === "rejected";
  const { data: original, error } = useData(isRejected && runPath(seen.run_id, "/source"));
  const path = runPath(seen.run_id, "/retry");
  const retry = useChange();

  async function check({ code, params }) {
    const body = { ...options, ...code, params, trials: trials.trim() || null, if_epoch: seen.epoch };
    const preview = async (body) => ({ ...(await post(path, { ...body, dry_run: true })), body, ready: true });
    return preview(body).catch(async (error) => {
      if (error.code !== "changed") throw error;
      return { ...(await preview({ ...body, as_submitted: true })), changes: error.message };
    });
  }

  const wasRetried = run.epoch !== seen.epoch || run.run_uid !== seen.run_uid;
  const title = options.from_nodes ? `Rerun from ${options.from_nodes}` : `Retry ${options.only_nodes ?? "the run"}`;
  return html`<${Dialog} title=${title} onClose=${onClose}>
    <${Fault} error=${error} />
    ${(!isRejected || original !== undefined) && html`
      <${PipelineForm} runId=${seen.run_id} original=${original} withFields=${!options.only_nodes} settings=${{ trials, state: run.state }}
        obstacle=${wasRetried && "The run has been retried since this dialog was opened. Go back to see how it stands."}
        check=${check} show=${show} label=${label} send=${(body) => retry(path, body).then(onClose)} onBack=${onClose}>
        ${!options.only_nodes && seen.searches.length > 0 && html`<div class="fields">
          <label for="trials">Trials in all</label><input id="trials" inputmode="numeric" placeholder="as before" value=${trials} onInput=${(e) => setTrials(e.target.value)} />
        </div>`}
      <//>`}
  <//>`;
}
