// The Submit page, which runs a pipeline once or deploys it. It is checked while it is typed.
import { go, runLink, swap } from "../core/route.js";
import { TextField } from "../forms/fields.js";
import { useMemory } from "../forms/memory.js";
import { PipelineForm, checkAt } from "../forms/pipeline_form.js";
import { useUserName } from "../forms/user.js";
import { Problems, ZonedTime } from "../parts/basics.js";
import { goWithNotice, noticeOf } from "../parts/notice.js";
import { html } from "../vendor/libraries.js";

const ForRun = ({ name, body }) =>
  `${name} is valid${body.backend ? "" : ", as far as can be told without choosing a back end"}.`;

/** @param {Api["CheckedDeployment"] & { body: Api["Deployment"] }} props */
const ForDeploy = ({ name, replaces, next_times, body }) => html`
  ${replaces ? `${name} is valid. Unless it is unchanged, it takes the place of ${replaces}, with all its triggers.` : `${name} is valid, and is a new stored pipeline.`}
  ${next_times.length > 0 && html`<p>Its next times, in ${body.timezone ?? "UTC"}:</p><ul class="times">${next_times.map((at) => html`<li><${ZonedTime} at=${at} /></li>`)}</ul>`}`;

const show = (result, selectLine) => html`<div class="banner succeeded">
  <${result.next_times ? ForDeploy : ForRun} ...${result} />${result.notes.length > 0 && html`<${Problems} problems=${result.notes} onPick=${selectLine} />`}
</div>`;

/** @param {{ query: Query }} props */
export function Submit({ query }) {
  const deploys = query.to === "deploy";
  const memory = useMemory("submit");
  const { given } = memory;
  const [by, nameField] = useUserName({ placeholder: "optional" });
  const field = (key, label, more) =>
    html`<${TextField} key=${key} label=${label} ...${memory.bind(key)} ...${more} />`;

  function check({ code, params, backend }) {
    if (!deploys) return checkAt("check", { ...code, params, backend });
    const deployment = {
      name: given("name") ?? "",
      cron: given("cron"),
      timezone: given("timezone"),
      priority: given("priority"),
      by,
    };
    return checkAt("form/deployment", { ...code, params, backend, ...deployment });
  }
  async function run(change, body) {
    const started = await change("runs", { ...body, run_id: given("id"), priority: given("priority") });
    go(runLink(started.run_id));
  }
  async function deploy(change, body) {
    const stored = await change("pipelines", body);
    const version = `${stored.name}@${stored.version}`;
    goWithNotice(
      `pipelines/${stored.name}`,
      noticeOf(stored, stored.changed ? `Deployed ${version}.` : `Unchanged: this is ${version} already.`),
    );
  }

  return html`<div class="heading"><h1>${deploys ? "Deploy" : "Submit"} a pipeline</h1></div>
    <${PipelineForm} memory=${memory} original="" subject=${[deploys, by]} check=${check} show=${show} label=${() => (deploys ? "Deploy it" : "Run it")} send=${deploys ? deploy : run}>
      <label for="action">Action</label>
      <select id="action" value=${deploys ? "deploy" : ""} onChange=${(event) => swap({ to: event.target.value })}>
        <option value="">run it once</option><option value="deploy">deploy it</option>
      </select>
      ${!deploys && field("id", "Run id", { placeholder: "generated" })}
      ${
        deploys &&
        html`
        ${field("name", "Name", { placeholder: "the source's own" })}
        ${field("cron", "Cron", { placeholder: "none, or such as 0 2 * * *" })}
        ${field("timezone", "Time zone", { placeholder: "UTC", list: "zones" })}
        ${nameField}
        <datalist id="zones">${Intl.supportedValuesOf("timeZone").map((zone) => html`<option value=${zone} />`)}</datalist>`
      }
      <label for="backend">Back end</label>
      <select ...${memory.bind("backend")}><option value="">the default</option><option>process</option><option>kubernetes</option></select>
      ${field("priority", "Priority", { placeholder: "0; a higher one goes first" })}
    <//>`;
}
