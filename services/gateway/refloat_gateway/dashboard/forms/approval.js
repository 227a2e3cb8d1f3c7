// Approvals: the banner of a run that waits for some, and a node's question, form and answer.
import { asText, cut } from "../core/format.js";
import { useData } from "../core/hooks.js";
import { paths, runPath } from "../core/paths.js";
import { opening } from "../core/route.js";
import { hasRole } from "../core/session.js";
import { Linked, Time } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";
import { TextField } from "./fields.js";
import { Form } from "./form.js";
import { useMemory } from "./memory.js";
import { useUserName } from "./user.js";

/** @param {{ run: Api["RunOverview"], tick: number }} props */
export function AwaitedApprovals({ run, tick }) {
  const { data } = useData(paths.approvals(run.run_id), tick);
  return html`<section class="banner waiting" aria-label="Approvals">
    <h2>${run.approvals === 1 ? "A node needs" : `${run.approvals.toLocaleString()} nodes need`} approval</h2>
    ${data?.map(({ node_id, message }) => html`<p key=${node_id}><a href=${opening(node_id)}>${node_id}</a>${message && `: ${cut(message, 200)}`}</p>`)}
  </section>`;
}

/**
 * Each value is the text that the scheduler reads back as that value.
 * @param {[string, Api["Question"]]} entry
 * @returns {Field}
 */
function fieldOf([name, { type, required, default: value, choices, description }]) {
  const text = (each) => (type === "json" ? JSON.stringify(each) : asText(each));
  const offered = !choices.length && type === "bool" ? [true, false] : choices;
  return {
    name,
    type,
    required,
    description,
    text: required || value === null ? null : text(value),
    choices: offered.map(text),
  };
}

/** @param {{ run: Api["RunOverview"], node: Api["Node"], approval: Api["Approval"] }} props */
function AnswerForm({ run, node, approval }) {
  const memory = useMemory(["answer", run.run_uid, run.epoch, node.id]);
  const [by, nameField] = useUserName();
  const answer = (verb, more) => async (change) => {
    if (!by) throw new Error("Give your name, which is recorded with the answer.");
    await change(runPath(run.run_id, `/${verb}`, { node: node.id }), {
      by,
      comment: memory.given("comment") ?? "",
      if_epoch: run.epoch,
      ...more,
    });
  };
  const actions = [
    { label: "Reject", class: "danger", send: answer("reject") },
    { label: "Approve", send: answer("approve", { params: Object.fromEntries(memory.typed.edits) }) },
  ];
  return html`<${Form} label="Answer" memory=${memory} fields=${Object.entries(approval.inputs).map(fieldOf)} subject=${by} actions=${actions}>
    ${nameField}
    <${TextField} label="Comment" placeholder="optional" ...${memory.bind("comment")} />
  <//>`;
}

/** @param {{ run: Api["RunOverview"], node: Api["Node"], approval: Api["Approval"] }} props */
export function Approval({ run, node, approval }) {
  const { message, approvers, approved, by, comment, answered_at } = approval;
  const isWaiting = node.waits_for === "approval";
  // A node that a retry has reopened keeps its last answer until it asks again.
  const isAnswered = by !== null && node.state === (approved ? "succeeded" : "failed");
  return html`<section aria-label="Approval">
    ${message && html`<p class="banner message ${isWaiting ? "waiting" : ""}"><${Linked} text=${message} /></p>`}
    ${isWaiting && node.until && html`<p class="muted">It waits for an answer until <${Time} at=${node.until} />.</p>`}
    ${isWaiting && approvers.length > 0 && html`<p class="muted">Only these may answer: ${approvers.join(", ")}.</p>`}
    ${isWaiting && (hasRole("approver") ? html`<${AnswerForm} run=${run} node=${node} approval=${approval} />` : html`<p class="muted">Answering needs the role approver.</p>`)}
    ${
      isAnswered &&
      html`<div class="banner ${node.state}">
      <b>${approved ? "Approved" : "Rejected"} by ${by}</b> <span class="muted">on <${Time} at=${answered_at} /></span>
      ${comment && html`<p class="message">${comment}</p>`}
    </div>`
    }
  </section>`;
}
