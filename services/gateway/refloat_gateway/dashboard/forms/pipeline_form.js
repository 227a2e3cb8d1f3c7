// The form for running, deploying or retrying a pipeline, which is checked while it is filled in.
//
// It guarantees that the request which is sent is exactly the one that was checked. As soon as the
// user changes anything, the result of the check is hidden and the button is disabled, until the
// new input has been checked.
import { isUnanswered, post } from "../core/api.js";
import { Fault } from "../parts/basics.js";
import { html, useEffect, useMemo, useRef, useState } from "../vendor/libraries.js";
import { useChosenFiles } from "./chosen.js";
import { Editor, selectLine } from "./editor.js";
import { base64 } from "./files.js";
import { Form, NotSent } from "./form.js";

const DEBOUNCE_MS = 250;

/**
 * Calls `ask` once `inputs` have not changed for a moment, unless `ask` is false. `data` or `error`
 * is its answer for the present inputs. `latest` is the last data, even if it was for earlier ones.
 * @template T
 * @param {false | undefined | (() => Promise<T>)} ask
 * @returns {{ data?: T, error?: Trouble, latest?: T }}
 */
function useDebounced(ask, inputs) {
  const question = useMemo(() => ({}), inputs);
  const [answer, setAnswer] = useState(
    /** @type {{ question?: object, data?: T, error?: Trouble, latest?: T }} */ ({}),
  );
  useEffect(() => {
    if (!ask) return;
    let isWanted = true;
    const keep = (outcome) =>
      isWanted && setAnswer((last) => ({ question, ...outcome, latest: outcome.data ?? last.latest }));
    const send = () =>
      ask().then(
        (data) => keep({ data }),
        (error) => keep({ error }),
      );
    const timer = setTimeout(send, answer.question ? DEBOUNCE_MS : 0);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [question]);
  return answer.question === question ? answer : { latest: answer.latest };
}

/** Asks `path` whether `body` is valid, and returns the answer as a result for PipelineForm. */
export async function checkAt(path, body) {
  return { ...(await post(path, body)), body };
}

/**
 * @typedef {{ body: object, valid: boolean, problems?: Api["Problem"][] }} Result
 * @param {object} props
 * @param {import("./memory.js").Memory} props.memory
 * @param {string} [props.runId] The run to retry, if any.
 * @param {string} [props.pipeline] The stored version to run, if any.
 * @param {string} [props.original] The text that the editor begins with. Without it there is none.
 * @param {boolean} [props.withFields]
 * @param {unknown} [props.subject] What else the check depends on.
 * @param {(input: Api["Form"] & { params: object }) => Promise<Result>} props.check
 * @param {(result: any, selectLine: (line: number) => void) => unknown} [props.show] What to show of a valid result.
 * @param {(result?: any) => string} props.label The text of the button.
 * @param {(change: Function, body: any) => Promise<unknown>} props.send
 * @param {string | false} [props.obstacle] Why nothing can be sent at present, if that is so.
 * @param {() => void} [props.onBack]
 * @param {unknown} [props.children]
 */
export function PipelineForm({
  memory,
  runId,
  pipeline,
  original,
  withFields = true,
  subject,
  check,
  show,
  label,
  send,
  obstacle,
  onBack,
  children,
}) {
  const chosen = useChosenFiles(memory);
  const [round, setRound] = useState(0);
  const textarea = useRef();
  const { source, edits, settings } = memory.typed;
  const faults = [obstacle, chosen.pipeline?.fault, ...chosen.beside.map((each) => each.fault)].filter(Boolean);
  const isInDialog = Boolean(runId || pipeline);
  const isBlank = !isInDialog && !source?.trim();
  const canAsk = !isBlank && !faults.length && !chosen.reading;

  /** @returns {Promise<Api["Form"]>} */
  function describe() {
    const files = Object.fromEntries(chosen.beside.map(({ name, bytes }) => [name, { base64: base64(bytes) }]));
    return post("form", { run_id: runId, pipeline, source, backend: settings.backend || null, chosen: files });
  }
  const form = useDebounced(canAsk && describe, [canAsk, source, chosen.beside, settings.backend, round]);
  const described = form.data;
  // If a parameter is removed from the source, its edit is not sent, but is kept in case it returns.
  const params = Object.fromEntries(edits.filter(([name]) => described?.fields.some((field) => field.name === name)));
  const checked = useDebounced(described && (() => check({ ...described, params })), [
    described,
    edits,
    settings,
    JSON.stringify(subject),
  ]);
  const result = checked.data;
  const failure = form.error ?? checked.error;
  const problems = (result ?? failure)?.problems ?? [];

  const askAgain = () => setRound((n) => n + 1);
  async function sendChecked(change) {
    if (await chosen.noticeChanges()) throw new NotSent();
    await send(change, result?.body).catch((error) => {
      // With no answer, the user must be able to send the same body again. After a refusal, the
      // earlier check may be out of date, so it is made again.
      if (!isUnanswered(error)) askAgain();
      throw error.code === "changed" ? new NotSent() : error;
    });
  }
  const pick = (line) => selectLine(textarea.current, line);
  const editor =
    original !== undefined &&
    html`<${Editor} source=${source ?? original} textarea=${textarea} problems=${problems} chosen=${chosen} inherited=${form.latest?.inherited ?? []} />`;
  const status = html`
    ${faults.map((message) => html`<${Fault} error=${{ message }} />`)}
    ${failure && !problems.length && html`<${Fault} error=${failure} />`}
    ${failure && failure.code !== "invalid" && html`<button type="button" onClick=${askAgain}>Check again</button>`}
    ${result?.valid && show?.(result, pick)}
    ${!result && canAsk && !failure && html`<p class="banner">Checking…</p>`}`;
  return html`<${Form} label="What to run" memory=${memory} fields=${withFields && !isBlank ? (form.latest?.fields ?? []) : []} heading="Parameters"
    problems=${problems} onPick=${original !== undefined && pick} subject=${[subject, faults]} beside=${editor} status=${status}
    isCard=${!isInDialog} takesFocus=${isInDialog && !original} onBack=${onBack}
    actions=${[{ label: label(result), isReady: Boolean(result?.valid), send: sendChecked }]}>${children}<//>`;
}
