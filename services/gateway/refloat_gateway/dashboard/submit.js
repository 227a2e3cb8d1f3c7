// The Submit page. The pipeline is checked while it is typed.
import { post, useChange } from "./api.js";
import { PipelineForm } from "./form.js";
import { Problems } from "./parts.js";
import { go, link } from "./route.js";
import { html, useState } from "./vendor/libraries.js";

async function check({ code, params, backend }) {
  const body = { ...code, params, backend };
  const checked = await post("check", body);
  return { ...checked, body, ready: checked.valid };
}

const show = ({ valid, name, problems, notes, body }, selectLine) =>
  valid
    ? html`<div class="banner succeeded">${name} is valid${body.backend ? "" : ", as far as can be told without choosing a back end"}.${notes.length > 0 && html`<${Problems} problems=${notes} onPick=${selectLine} />`}</div>`
    : html`<div class="banner failed"><${Problems} problems=${problems} onPick=${selectLine} /></div>`;

export function Submit() {
  const [id, setId] = useState("");
  const [backend, setBackend] = useState("");
  const submit = useChange();
  async function send(body) {
    const run = await submit("runs", { ...body, run_id: id || null });
    go(link(`runs/${run.run_id}`));
  }
  return html`<div class="heading"><h1>Submit a pipeline</h1></div>
    <${PipelineForm} original="" settings=${{ id, backend }} check=${check} show=${show} label=${() => "Run it"} send=${send}>
      <div class="fields">
        <label for="id">Run id</label><input id="id" placeholder="generated" value=${id} onInput=${(e) => setId(e.target.value)} />
        <label for="backend">Back end</label>
        <select id="backend" value=${backend} onChange=${(e) => setBackend(e.target.value)}><option value="">the default</option><option>process</option><option>kubernetes</option></select>
      </div>
    <//>`;
}
