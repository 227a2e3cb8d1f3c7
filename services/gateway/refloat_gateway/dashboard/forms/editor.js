// The editor for a pipeline's source, with inputs for choosing its file and the files beside it.
import { html, useRef } from "../vendor/libraries.js";
import { asShown, edited } from "./text.js";

const NUMBERED_LINES = 5000;

export function selectLine(textarea, line) {
  const lines = textarea.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  textarea.focus();
  textarea.setSelectionRange(start, start + (lines[line - 1] ?? "").length);
  textarea.scrollTop = (line - 1) * parseFloat(getComputedStyle(textarea).lineHeight) - 100;
}

// Makes the handler of a file input. It empties the input, because a browser otherwise reports no
// change when the same file is chosen again.
const onFilesChosen =
  (use) =>
  ({ target }) => {
    const files = [...target.files];
    target.value = "";
    if (files.length) use(files);
  };

/** @param {{ source: string, textarea: object, problems: Api["Problem"][], chosen: ReturnType<typeof import("./chosen.js").useChosenFiles>, inherited: string[] }} props */
export function Editor({ source, textarea, problems, chosen, inherited }) {
  const gutter = useRef(/** @type {HTMLElement | null} */ (null));
  const shown = asShown(source);
  const faulty = new Set(problems.filter((each) => !each.file).map((each) => each.line));
  return html`<section>
    <div class="toolbar">
      <label>Pipeline <input type="file" onChange=${onFilesChosen(([file]) => chosen.setPipeline(file))} /></label>
      <label>Files beside it <input type="file" multiple onChange=${onFilesChosen(chosen.addBeside)} /></label>
    </div>
    ${
      chosen.beside.length + inherited.length > 0 &&
      html`<ul class="chosen" aria-label="Files">
      ${chosen.beside.map(
        ({ name }) => html`<li key=${name}>
        <code>${name}</code> <button type="button" class="link" aria-label="Remove ${name}" onClick=${() => chosen.removeBeside(name)}>Remove</button>
      </li>`,
      )}
      ${inherited.length > 0 && html`<li class="muted">As submitted: ${inherited.slice(0, 20).join(", ")}${inherited.length > 20 && `, and ${inherited.length - 20} more`}</li>`}
    </ul>`
    }
    <div class="card flush editor">
      <div class="gutter" ref=${gutter} aria-hidden="true">${shown.split("\n", NUMBERED_LINES).map((_, n) => html`<div class=${faulty.has(n + 1) ? "faulty" : ""}>${n + 1}</div>`)}</div>
      <textarea ref=${textarea} aria-label="Source" spellcheck=${false} autocapitalize="off" wrap="off" value=${shown}
        placeholder="Choose a file, or paste one: Refloat's YAML, KFP, an Argo Workflow or a Katib Experiment."
        onInput=${(event) => chosen.setSource(edited(source, event.target.value))} onScroll=${(event) => gutter.current?.scrollTo(0, event.target.scrollTop)}></textarea>
    </div>
  </section>`;
}
