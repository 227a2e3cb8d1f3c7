// Approvals: the banner of a run that waits for some, and a node's question, form and answer.
import { runPath, useAction, useChange, useData } from "./api.js";
import { Fields } from "./fields.js";
import { Fault, TextField, Time, asText, sentence } from "./parts.js";
import { changed } from "./route.js";
import { hasRole } from "./session.js";
import { useUserName } from "./user.js";
import { html, useState } from "./vendor/libraries.js";

const LISTED = 5;
const MESSAGE_CHARS = 200;

export function AwaitedApprovals({ run, tick }) {
  const { data } = useData(runPath(run.run_id, "/nodes", { deep: true, state: "waiting" }), tick);
  const nodes = data?.nodes.filter((node) => node.waits_for === "approval").slice(0, LISTED) ?? [];
  const start = (text) => (text.length > MESSAGE_CHARS ? `${text.slice(0, MESSAGE_CHARS)}…` : text);
  return html`<section class="banner waiting" aria-label="Approvals">
    <h2>${run.approvals === 1 ? "A node needs" : `${run.approvals.toLocaleString()} nodes need`} approval</h2>
    ${nodes.map(({ id, approval }) => html`<p key=${id}><a href=${changed({ node: id, attempt: null })}>${id}</a>${approval.message && `: ${start(approval.message)}`}</p>`)}
  </section>`;
}

// Each value is the text that the scheduler reads back as that value.
function fieldOf([name, { type, required, default: value, choices, description }]) {
  const text = (each) => (type === "json" ? JSON.stringify(each) : asText(each));
  const offered = !choices.length && type === "bool" ? [true, false] : choices;
  return { name, type, required, description, text: required || value === null ? null : text(value), choices: offered.map(text) };
}

function AnswerForm({ run, node }) {
  const [edits, setEdits] = useState(new Map());
  const [by, nameField] = useUserName();
  const [comment, setComment] = useState("");
  const [sent, setSent] = useState(edits);
  const [act, { busy, error }] = useAction();
  const change = useChange();
  function type(name, text) {
    const next = new Map(edits);
    text === undefined ? next.delete(name) : next.set(name, text);
    setEdits(next);
  }
  const answer = (verb, more) => act(async () => {
    if (!by) throw new Error("Give your name, which is recorded with the answer.");
    setSent(edits);
    await change(runPath(run.run_id, `/${verb}`, { node: node.id }), { by, comment, if_epoch: run.epoch, ...more });
  });

  const problemOf = (name) => error?.problems?.find((each) => each.path === `params.${name}`);
  // The fix for a missing value is an option of the command line, which is no help here.
  const described = (problem, name) => `${sentence(problem.message)}. ${sent.has(name) ? problem.fix : ""}`;
  const fields = Object.entries(node.approval.inputs).map(fieldOf).map((field) => {
    const problem = sent.get(field.name) === edits.get(field.name) && problemOf(field.name);
    return { ...field, fault: problem && described(problem, field.name) };
  });
  const others = error?.problems?.filter((each) => !fields.some(({ name }) => each === problemOf(name)));
  // Enter sends nothing, because it could not tell approving from rejecting.
  return html`<form aria-label="Answer" onSubmit=${(event) => event.preventDefault()}><fieldset disabled=${busy}>
    ${fields.length > 0 && html`<${Fields} fields=${fields} edits=${edits} onType=${type} />`}
    <div class="fields">
      ${nameField}
      <${TextField} id="comment" label="Comment" placeholder="optional" value=${comment} onText=${setComment} />
    </div>
    <${Fault} error=${error && { message: error.message, problems: others }} />
    <div class="actions">
      <button type="button" class="danger" onClick=${answer("reject")}>Reject</button>
      <button type="button" class="primary" onClick=${answer("approve", { params: Object.fromEntries(edits) })}>Approve</button>
    </div>
  </fieldset></form>`;
}

export function Approval({ run, node }) {
  const { message, approvers, approved, by, comment, answered_at } = node.approval;
  const isWaiting = node.waits_for === "approval";
  // A node that a retry has reopened keeps its last answer until it asks again.
  const isAnswered = by !== null && node.state === (approved ? "succeeded" : "failed");
  return html`<section aria-label="Approval">
    ${message && html`<p class="banner message ${isWaiting ? "waiting" : ""}">${message}</p>`}
    ${isWaiting && node.until && html`<p class="muted">It waits for an answer until <${Time} at=${node.until} />.</p>`}
    ${isWaiting && approvers.length > 0 && html`<p class="muted">Only these may answer: ${approvers.join(", ")}.</p>`}
    ${isWaiting && (hasRole("approver") ? html`<${AnswerForm} key="${run.run_uid} ${run.epoch}" run=${run} node=${node} />` : html`<p class="muted">Answering needs the role approver.</p>`)}
    ${isAnswered && html`<div class="banner ${node.state}">
      <b>${approved ? "Approved" : "Rejected"} by ${by}</b> <span class="muted">on <${Time} at=${answered_at} /></span>
      ${comment && html`<p class="message">${comment}</p>`}
    </div>`}
  </section>`;
}
