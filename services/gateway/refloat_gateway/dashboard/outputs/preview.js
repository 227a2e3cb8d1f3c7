// Shows the files of an artifact. A file's extension says how, and the reader may choose otherwise.
import { readStart } from "../core/api.js";
import { count, size, withoutTerminalCodes } from "../core/format.js";
import { useData, useLoaded } from "../core/hooks.js";
import { paths, runPath } from "../core/paths.js";
import { Download, Linked, Loading } from "../parts/basics.js";
import { html, useEffect, useMemo, useState } from "../vendor/libraries.js";
import { Markdown } from "./markdown.js";
import { Report } from "./report.js";
import { Table } from "./table.js";

const MIB = 2 ** 20;
const GALLERY = 12;
const ASSETS = 100;
/** How much of a file is fetched for each way of showing it, and whether that must be all of it. */
const KINDS = {
  text: { most: MIB / 4, isPartOk: true },
  table: { most: MIB, isPartOk: true },
  Parquet: { most: 32 * MIB },
  image: { most: 16 * MIB },
  Markdown: { most: 2 * MIB },
  HTML: { most: 32 * MIB },
};
const EXTENSIONS = {
  image: "png jpg jpeg gif webp avif bmp svg",
  table: "csv tsv",
  Parquet: "parquet pq",
  Markdown: "md markdown",
  HTML: "html htm",
  text: "txt json jsonl yaml yml log toml xml",
};
const MEDIA_TYPES = { svg: "image/svg+xml", css: "text/css", js: "text/javascript" };

const extensionOf = (name) => (name.match(/\.(\w+)$/)?.[1] ?? "").toLowerCase();

/** How a file is shown, or undefined if its name does not say. */
const kindOf = (name, fallback = "") => {
  const byExtension = (extension) =>
    Object.keys(EXTENSIONS).find((kind) => EXTENSIONS[kind].split(" ").includes(extension));
  return byExtension(extensionOf(name)) ?? byExtension(fallback);
};

/** Unlike a blob's address, this has no origin. So an SVG's scripts get nowhere even in a tab of their own. */
function asDataUrl(blob, name) {
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([blob], { type: MEDIA_TYPES[extensionOf(name)] ?? "image/png" }));
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

function Picture({ name, source }) {
  const [isBroken, setBroken] = useState(false);
  return isBroken
    ? html`<p class="muted">It is not a picture that this browser can show.</p>`
    : html`<img class="picture" src=${source} alt=${name} onError=${() => setBroken(true)} />`;
}

/** @param {{ path: string, name: string, bytes: number, kind: string, resolve?: Function }} props */
function Content({ path, name, bytes, kind, resolve }) {
  const { most, isPartOk } = KINDS[kind];
  const isWhole = bytes <= most;
  const { data, error } = useLoaded((isWhole || isPartOk) && path, async (signal) => {
    const blob = await readStart(path, most + Number(isWhole), signal);
    if (kind === "image") return { source: await asDataUrl(blob, name) };
    return kind === "Parquet" ? { blob } : { text: await decode(blob) };
  });
  if (!isWhole && !isPartOk)
    return html`<p class="muted">It has more than ${size(most)}, which is too much to show. Download it.</p>`;
  if (!data) return html`<${Loading} error=${error} />`;
  if (data.text?.includes("\0"))
    return html`<p class="muted">It is not text. Download it, or choose another way to show it.</p>`;
  const View = { image: Picture, table: Table, Parquet: Table, Markdown, HTML: Report }[kind];
  // The last character of a file's start may have been cut in two.
  const encoding =
    data.text?.slice(0, -1).includes("\ufffd") &&
    html`<p class="muted">Some of it is not UTF-8, and is shown as \ufffd. Save it as UTF-8.</p>`;
  if (View) return html`${encoding}<${View} name=${name} isWhole=${isWhole} resolve=${resolve} ...${data} />`;
  return html`${encoding}<pre class="log" tabindex="0" aria-label=${name}><${Linked} text=${withoutTerminalCodes(data.text)} /></pre>
    ${!isWhole && html`<p class="footnote">The first ${size(most)}</p>`}`;
}

/** A reader follows a byte order mark, as of a file that a spreadsheet has saved. */
function decode(blob) {
  const reader = new FileReader();
  reader.readAsText(blob);
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

function File({ runId, uri, file, name, media, files }) {
  const [kind, setKind] = useState(kindOf(name, media) ?? "text");
  const pathOf = (member) => runPath(runId, "/artifact", { uri, file: member });
  const [isLacking, setLacking] = useState(false);
  const [fetched, leaving] = useMemo(() => [new Map(), new AbortController()], []);
  useEffect(() => () => leaving.abort(), []);
  const placeOf = (name) => new URL(encodeURI(name).replace(/[#?]/g, encodeURIComponent), "file:///");
  const byPlace = useMemo(() => new Map(files.map((each) => [placeOf(each.name).pathname, each])), [files]);
  /** The data of a file beside this one, by the address that this one has for it. */
  async function resolve(address) {
    const wanted = URL.parse(address, placeOf(file.name));
    if (wanted?.protocol !== "file:") return undefined;
    const found = byPlace.get(wanted.pathname);
    if (!found || found.size > KINDS.image.most || (!fetched.has(found) && fetched.size >= ASSETS))
      return void setLacking(true);
    const read = async () => asDataUrl(await readStart(pathOf(found.name), found.size + 1, leaving.signal), found.name);
    if (!fetched.has(found)) fetched.set(found, read());
    return fetched.get(found);
  }
  return html`<${Content} key=${kind} path=${pathOf(file.name)} name=${name} bytes=${file.size} kind=${kind} resolve=${files.length > 1 && resolve} />
    <div class="footnote">
      <span>${size(file.size)}</span>
      ${isLacking && html`<span>Some files that it names are missing, too large or too many to be shown.</span>`}
      <label>Show as <select value=${kind} onChange=${(event) => setKind(event.target.value)}>${Object.keys(KINDS).map((each) => html`<option>${each}</option>`)}</select></label>
      ${file.name && html`<${Download} path=${pathOf(file.name)} name=${file.name}>Download this file<//>`}
    </div>`;
}

/** @param {{ runId: string, uri: string, media?: string, listing: Api["Listing"] }} props */
function Folder({ runId, uri, media, listing: { files, total } }) {
  const isPicture = (file) => kindOf(file.name) === "image";
  const page = files.find((file) => /^(index|report)\.html?$|^readme\.md$/i.test(file.name));
  const isGallery = !page && files.every(isPicture);
  const [chosen, setChosen] = useState(
    page ?? (isGallery ? undefined : files.find((file) => kindOf(file.name, media))),
  );
  const picture = (file) => html`<figure key=${file.name}>
    <${Content} path=${runPath(runId, "/artifact", { uri, file: file.name })} name=${file.name} bytes=${file.size} kind="image" /><figcaption>${file.name}</figcaption>
  </figure>`;
  return html`
    <div class="footnote">
      <label>${total > files.length ? `The first ${files.length} of ${count(total, "file")}` : count(total, "file")}${" "}
        <select aria-label="File" value=${chosen ? files.indexOf(chosen) : -1} onChange=${(event) => setChosen(files[event.target.value])}>
          <option value="-1">${isGallery ? `${files.length > GALLERY ? `the first ${GALLERY}` : "all"} pictures` : "choose one"}</option>
          ${files.map((file, n) => html`<option value=${n}>${file.name}</option>`)}
        </select>
      </label>
    </div>
    ${chosen && html`<${File} key=${chosen.name} runId=${runId} uri=${uri} file=${chosen} name=${chosen.name} media=${media} files=${files} />`}
    ${!chosen && isGallery && html`<div class="gallery">${files.slice(0, GALLERY).map(picture)}</div>`}`;
}

/**
 * `media` is the extension to go by if the file has none. With `onlyIfKnown`, a file is shown only
 * if its name says how, and `otherwise` is shown in its place.
 */
export function Preview({ runId, uri, name, media, onlyIfKnown, otherwise }) {
  const { data, error } = useData(paths.files(runId, uri));
  if (!data) return html`<${Loading} error=${error} />`;
  const [first] = data.files;
  if (!first) return html`<p class="muted">The folder is empty.</p>`;
  if (first.name) return html`<${Folder} runId=${runId} uri=${uri} media=${media} listing=${data} />`;
  if (onlyIfKnown && !kindOf(name, media)) return otherwise(first.size);
  return html`<${File} runId=${runId} uri=${uri} file=${first} name=${name} media=${media} files=${[]} />`;
}
