// Shows parameters, inputs and outputs. An artifact is shown by what it holds, and not by its address.
import { asText, count, cut, isArtifact, nameOf, size, toNumber } from "../core/format.js";
import { useSeen } from "../core/hooks.js";
import { runPath } from "../core/paths.js";
import { Download, Linked } from "../parts/basics.js";
import { html, useErrorBoundary, useState } from "../vendor/libraries.js";
import { Classification, isDrawn } from "./classification.js";
import { MetricTiles } from "./metrics.js";
import { Preview } from "./preview.js";

const VALUE_CHARS = 2000;
const PARTS = 10;

/** Each artifact in a value, with the keys that lead to it. */
function* artifactsIn(value, place = "") {
  if (isArtifact(value)) yield [place, value];
  else if (typeof value === "object" && value) {
    // A Flyte dataset is an artifact, and the name of its files' format.
    if (isArtifact(value.uri) && value.file_format) yield [place, { ...value.uri, format: value.file_format }];
    else
      for (const [key, part] of Object.entries(value))
        yield* artifactsIn(part, Array.isArray(value) ? `${place}[${key}]` : `${place}.${key}`);
  }
}

const isInStore = (artifact) => /\/content\/[0-9a-f]{64}\b/.test(artifact.uri ?? "");

/** Whether a value has anything that needs more room than a line. */
export const hasArtifacts = (value) => !artifactsIn(value).next().done;

function Text({ value }) {
  const text =
    typeof value === "string"
      ? value
      : JSON.stringify(value, (_, part) => (isArtifact(part) ? `<${nameOf(part) || "path"}>` : part));
  // A link that is cut would lead somewhere else.
  return html`<code>${text.length > VALUE_CHARS ? cut(text, VALUE_CHARS) : html`<${Linked} text=${text} />`}</code>`;
}

function Metadata({ metadata }) {
  const entries = Object.entries(metadata).filter(([key, value]) => !isDrawn(key, value));
  const isNumber = ([, value]) => toNumber(value) !== undefined;
  const others = entries.filter((entry) => !isNumber(entry));
  return html`<${MetricTiles} metrics=${Object.fromEntries(entries.filter(isNumber))} />
    <${Classification} metadata=${metadata} />
    ${others.length > 0 && html`<${Values} values=${Object.fromEntries(others)} />`}`;
}

/** One that `isOpen` is shown at once, if there is a way. Any other waits for a click. */
function Artifact({ runId, artifact, media, isOpen }) {
  const [element, isSeen] = useSeen();
  const [isAsked, setAsked] = useState(false);
  const { uri, source, metadata } = artifact;
  if (metadata.python && metadata.outline)
    return html`<code>${asText(metadata.text ?? "")} <span class="muted">a pickled ${asText(metadata.python)}</span></code>`;
  const canShow = runId && uri && !/^https?:/.test(uri);
  const ask = (bytes) =>
    html`<p class="footnote">${bytes !== undefined && html`<span>${size(bytes)}</span>`}<button class="link" onClick=${() => setAsked(true)}>Show it</button></p>`;
  const isShown = canShow && (isAsked || (isOpen && isSeen && isInStore(artifact)));
  return html`<div class="artifact" ref=${element}>
    ${(source || (uri && !isInStore(artifact))) && html`<code class="muted"><${Linked} text=${asText(source ?? uri)} /></code>`}
    ${!uri && !Object.keys(metadata).length && html`<span class="muted">The task wrote nothing for it.</span>`}
    <${Metadata} metadata=${metadata} />
    ${isShown ? html`<${Preview} key=${uri} runId=${runId} uri=${uri} name=${nameOf(artifact)} media=${media ?? artifact.format} onlyIfKnown=${!isAsked} otherwise=${ask} />` : canShow && ask()}
  </div>`;
}

function Value({ value, ...shared }) {
  const [shown, setShown] = useState(PARTS);
  // A task may put anything into its metadata, and that must not cost the rest of the page.
  const [fault] = useErrorBoundary();
  if (fault) return html`<code>${cut(asText(value), VALUE_CHARS)}</code>`;
  if (isArtifact(value)) return html`<${Artifact} artifact=${value} ...${shared} />`;
  const parts = [...artifactsIn(value)];
  const isOnlyArtifacts = parts.length > 0 && [value].flat().every((each) => isArtifact(each) || each?.file_format);
  return html`${!isOnlyArtifacts && html`<${Text} value=${value} />`}
    ${parts.slice(0, shown).map(
      ([place, artifact]) => html`<div class="part" key=${place}>
      <div class="heading">
        <code>${place.replace(/^\./, "")} <span class="muted">${nameOf(artifact)}</span></code>
        ${shared.runId && artifact.uri && html`<div class="actions"><${Download} path=${runPath(shared.runId, "/artifact", { uri: artifact.uri })} name=${nameOf(artifact)} /></div>`}
      </div>
      <${Artifact} artifact=${artifact} ...${shared} />
    </div>`,
    )}
    ${parts.length > shown && html`<p class="footnote"><span>${shown} of ${count(parts.length, "path")}</span><button class="link" onClick=${() => setShown(shown + PARTS)}>Show more</button></p>`}`;
}

/**
 * @param {object} props
 * @param {Record<string, any>} props.values
 * @param {string} [props.runId] The run in whose store the artifacts are. Without it they are only named.
 * @param {object} [props.outputsOf] For outputs, the query that says whose they are.
 * @param {(name: string) => string} [props.lineageOf] The link to an output's lineage.
 * @param {Record<string, string>} [props.media]
 * @param {boolean} [props.isFolded] Whether even outputs wait for a click, as they are shown elsewhere.
 */
export function Values({ values, runId, outputsOf, lineageOf, media = {}, isFolded }) {
  const entries = Object.entries(values);
  if (!entries.length) return html`<p class="muted">None.</p>`;
  const canSave = (value) =>
    isArtifact(value)
      ? value.uri && !/^https?:/.test(value.uri)
      : hasArtifacts(value) || asText(value).length > VALUE_CHARS;
  return html`<dl class="values">${entries.map(
    ([name, value]) => html`<div key=${name} class=${hasArtifacts(value) ? "large" : ""}>
    <dt>${name}</dt>
    <dd><${Value} value=${value} runId=${runId} media=${Object.hasOwn(media, name) ? media[name] : undefined} isOpen=${outputsOf && !isFolded} /></dd>
    ${
      outputsOf &&
      html`<dd class="actions">
      ${lineageOf && html`<a href=${lineageOf(name)} aria-label="Lineage of ${name}">Lineage</a>`}
      ${canSave(value) && html`<${Download} path=${runPath(runId, "/output", { ...outputsOf, name })} name=${name} />`}
    </dd>`
    }
  </div>`,
  )}</dl>`;
}
