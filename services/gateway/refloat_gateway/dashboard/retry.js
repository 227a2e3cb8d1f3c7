// Retry, with changed parameters and a preview of what would run.
import { call, required, runPath, useAction, useData } from "./api.js";
import { Dialog, Fault, ParamFields } from "./parts.js";
import { html, useEffect, useState } from "./vendor/libraries.js";

const SHOWN = 200;
const ACTIONS = { run: "runs", undecided: "may run", keep: "is kept", skip: "is skipped" };

function Preview({ forecast }) {
  const groups = Object.keys(ACTIONS).map((action) => forecast.filter((each) => each.action === action));
  const [runs, undecided, kept] = groups.map((group) => group.length.toLocaleString());
  return html`<p role="status"><b>${runs} to run</b>, ${kept} kept${groups[1].length > 0 && `, ${undecided} depending on what those produce`}.</p>
    <div class="preview" tabindex="0"><table><tbody>${groups.flat().slice(0, SHOWN).map((each) => html`<tr>
      <td><code>${each.node_id}</code></td><td class="forecast ${each.action}">${ACTIONS[each.action]}</td><td class="muted">${each.reason}</td>
    </tr>`)}</tbody></table></div>`;
}

export function RetryDialog({ run, options = {}, onClose }) {
  const [params, setParams] = useState({});
  const [trials, setTrials] = useState("");
  const [source, setSource] = useState();
  const [preview, setPreview] = useState({});
  const [act, { busy, error }] = useAction();
  const original = useData(run.state === "rejected" && runPath(run.run_id, "/source")).data;
  const body = { ...options, params, source, trials: +trials || null, if_epoch: run.epoch };
  const send = (extra) => call(runPath(run.run_id, "/retry"), { method: "POST", body: { ...body, ...extra } });
  useEffect(() => {
    let wanted = true;
    const ask = () => send({ dry_run: true }).catch((refusal) => ({ refusal })).then((answer) => wanted && setPreview(answer));
    const timer = setTimeout(ask, Object.keys(preview).length ? 300 : 0);
    return () => ((wanted = false), clearTimeout(timer));
  }, [JSON.stringify(body)]);
  const title = options.from_nodes ? `Rerun from ${options.from_nodes}` : `Retry ${options.only_nodes ?? "the run"}`;
  return html`<${Dialog} title=${title} onClose=${onClose}>
    <form onSubmit=${act(() => send().then(onClose))}>
      ${original !== undefined && html`<textarea aria-label="Pipeline" rows="14" spellcheck=${false} value=${source ?? original} onInput=${(e) => setSource(e.target.value)}></textarea>`}
      ${!options.only_nodes && html`<${ParamFields} params=${{ ...required(run.problems), ...run.params }} edits=${params} onEdit=${setParams} />`}
      ${!options.only_nodes && run.searches.length > 0 && html`<div class="fields">
        <label for="trials">Trials in all</label><input id="trials" type="number" min="1" placeholder="as before" value=${trials} onInput=${(e) => setTrials(e.target.value)} />
      </div>`}
      <${Fault} error=${error ?? preview.refusal} />
      ${preview.forecast && html`<${Preview} forecast=${preview.forecast} />`}
      <div class="actions"><button type="button" onClick=${onClose}>Back</button><button class="primary" disabled=${busy}>Retry now</button></div>
    </form>
  <//>`;
}
