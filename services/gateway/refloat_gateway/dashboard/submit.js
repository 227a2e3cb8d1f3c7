// The Submit page, which runs a pipeline once or deploys it. It is checked while it is typed.
import { useChange } from "./api.js";
import { PipelineForm, checkAt } from "./form.js";
import { goWithNotice, noticeOf } from "./notice.js";
import { Problems, TextField, ZonedTime } from "./parts.js";
import { go, runLink, swap } from "./route.js";
import { useUserName } from "./user.js";
import { html, useState } from "./vendor/libraries.js";

const ForRun = ({ name, body }) => `${name} is valid${body.backend ? "" : ", as far as can be told without choosing a back end"}.`;

const ForDeploy = ({ name, replaces, next_times, body }) => html`
  ${replaces ? `${name} is valid. Unless it is unchanged, it takes the place of ${replaces}, with all its triggers.` : `${name} is valid, and is a new stored pipeline.`}
  ${next_times.length > 0 && html`<p>Its next times, in ${body.timezone ?? "UTC"}:</p><ul class="times">${next_times.map((at) => html`<li><${ZonedTime} at=${at} /></li>`)}</ul>`}`;

const show = (result, selectLine) =>
  result.valid
    ? html`<div class="banner succeeded"><${result.next_times ? ForDeploy : ForRun} ...${result} />${result.notes.length > 0 && html`<${Problems} problems=${result.notes} onPick=${selectLine} />`}</div>`
    : html`<div class="banner failed"><${Problems} problems=${result.problems} onPick=${selectLine} /></div>`;

export function Submit({ query }) {
  const deploys = query.to === "deploy";
  const [typed, setTyped] = useState({ id: "", backend: "", priority: "", name: "", cron: "", timezone: "" });
  const [by, nameField] = useUserName({ placeholder: "optional" });
  const set = (key) => (text) => setTyped((last) => ({ ...last, [key]: text }));
  const given = (key) => typed[key].trim() || null;
  const field = (key, label, more) => html`<${TextField} key=${key} id=${key} label=${label} value=${typed[key]} onText=${set(key)} ...${more} />`;
  const change = useChange();

  const check = ({ code, params, backend }) =>
    deploys
      ? checkAt("form/deployment", { ...code, params, backend, name: given("name") ?? "", cron: given("cron"), timezone: given("timezone"), priority: given("priority"), by })
      : checkAt("check", { ...code, params, backend });
  async function run(body) {
    const started = await change("runs", { ...body, run_id: typed.id || null, priority: given("priority") });
    go(runLink(started.run_id));
  }
  async function deploy(body) {
    const stored = await change("pipelines", body);
    const version = `${stored.name}@${stored.version}`;
    goWithNotice(`pipelines/${stored.name}`, noticeOf(stored, stored.changed ? `Deployed ${version}.` : `Unchanged: this is ${version} already.`));
  }

  return html`<div class="heading"><h1>${deploys ? "Deploy" : "Submit"} a pipeline</h1></div>
    <${PipelineForm} original="" settings=${{ ...typed, deploys, by }} check=${check} show=${show} label=${() => (deploys ? "Deploy it" : "Run it")} send=${deploys ? deploy : run}>
      <div class="fields">
        <label for="action">Action</label>
        <select id="action" value=${deploys ? "deploy" : ""} onChange=${(e) => swap({ to: e.target.value })}>
          <option value="">run it once</option><option value="deploy">deploy it</option>
        </select>
        ${!deploys && field("id", "Run id", { placeholder: "generated" })}
        ${deploys && html`
          ${field("name", "Name", { placeholder: "the source's own" })}
          ${field("cron", "Cron", { placeholder: "none, or such as 0 2 * * *" })}
          ${field("timezone", "Time zone", { placeholder: "UTC", list: "zones" })}
          ${nameField}
          <datalist id="zones">${Intl.supportedValuesOf("timeZone").map((zone) => html`<option value=${zone} />`)}</datalist>`}
        <label for="backend">Back end</label>
        <select id="backend" value=${typed.backend} onChange=${(e) => set("backend")(e.target.value)}><option value="">the default</option><option>process</option><option>kubernetes</option></select>
        ${field("priority", "Priority", { placeholder: "0; a higher one goes first" })}
      </div>
    <//>`;
}
