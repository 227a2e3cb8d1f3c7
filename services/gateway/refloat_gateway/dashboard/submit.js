// Submitting a pipeline, which is checked while it is typed.
import { call, required, useAction } from "./api.js";
import { Fault, ParamFields, Problems } from "./parts.js";
import { go, link } from "./route.js";
import { html, useEffect, useRef, useState } from "./vendor/libraries.js";

async function readText(file) {
  if (/\.(py|zip|tar\.gz|tgz)$/.test(file.name)) throw new Error(`Submit ${file.name} with \`refloat run\`, or choose the YAML that it compiles to.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  return new TextDecoder({ 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8", { fatal: true }).decode(bytes);
}

const readBase64 = (file) => new Promise((resolve) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split(",")[1] ?? "") });
  reader.readAsDataURL(file);
});

async function gather(source, beside) {
  const named = new Set([...source.matchAll(/pipeline"?:\s*["']?(?:\.\/)?([^\s"',}]+)/g)].map((match) => match[1]));
  const [files, pipelines] = [{}, {}];
  for (const file of beside) {
    if (named.has(file.name)) pipelines[file.name] = await readText(file);
    else files[file.name] = { base64: await readBase64(file) };
  }
  return { files, pipelines };
}

export function Submit() {
  const [form, setForm] = useState({ source: "", beside: [], backend: "", id: "", params: {} });
  const [checked, setChecked] = useState({ problems: [], params: {} });
  const [declared, setDeclared] = useState({});
  const [act, { busy, error }] = useAction();
  const [editor, gutter] = [useRef(), useRef()];
  const set = (change) => setForm((last) => ({ ...last, ...change }));
  const body = async () => ({ source: form.source, params: form.params, backend: form.backend || null, ...(await gather(form.source, form.beside)) });
  useEffect(() => {
    let wanted = Boolean(form.source.trim());
    const timer = setTimeout(async () => {
      const answer = wanted && (await body().then((body) => call("check", { method: "POST", body })).catch((refusal) => ({ refusal, problems: [], params: {} })));
      if (!wanted) return;
      const edits = Object.entries(form.params);
      const kept = edits.filter(([name]) => !answer.problems.some((each) => each.message === `unknown parameter '${name}'`));
      if (kept.length < edits.length) return set({ params: Object.fromEntries(kept) }); // It has left the source.
      setDeclared({ ...answer.params, ...required(answer.problems), ...Object.fromEntries(kept.map(([name]) => [name, declared[name] ?? ""])) });
      setChecked(answer);
    }, 350);
    return () => ((wanted = false), clearTimeout(timer));
  }, [form.source, form.beside, form.backend, form.params]);

  const lines = form.source.split("\n");
  function select(line) {
    const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
    editor.current.focus();
    editor.current.setSelectionRange(start, start + (lines[line - 1] ?? "").length);
    editor.current.scrollTop = (gutter.current.children[line - 1]?.offsetTop ?? 0) - 100;
  }
  const submit = act(async () => {
    const run = await call("runs", { method: "POST", body: { ...(await body()), run_id: form.id || null } });
    go(link(`runs/${run.run_id}`));
  });
  const faulty = new Set(checked.problems.filter((each) => !each.file).map((each) => each.line));
  return html`<div class="heading"><h1>Submit a pipeline</h1></div>
    <form class="split" onSubmit=${submit}>
      <section>
        <div class="toolbar">
          <label>Pipeline <input type="file" onChange=${(e) => act(async () => set({ source: await readText(e.target.files[0]), params: {} }))()} /></label>
          <label>Files beside it <input type="file" multiple onChange=${(e) => set({ beside: [...e.target.files] })} /></label>
        </div>
        <div class="card flush editor">
          <div class="gutter" ref=${gutter} aria-hidden="true">${lines.slice(0, 5000).map((_, n) => html`<div class=${faulty.has(n + 1) ? "faulty" : ""}>${n + 1}</div>`)}</div>
          <textarea ref=${editor} aria-label="Source" required spellcheck=${false} wrap="off" value=${form.source}
            placeholder="Choose a file, or paste one: Refloat's YAML, KFP, an Argo Workflow or a Katib Experiment."
            onInput=${(e) => set({ source: e.target.value })} onScroll=${(e) => (gutter.current.scrollTop = e.target.scrollTop)}></textarea>
        </div>
      </section>
      <aside class="card panel">
        <div class="fields">
          <label for="id">Run id</label><input id="id" placeholder="generated" value=${form.id} onInput=${(e) => set({ id: e.target.value })} />
          <label for="backend">Back end</label>
          <select id="backend" onChange=${(e) => set({ backend: e.target.value })}><option value="">the default</option><option>process</option><option>kubernetes</option></select>
        </div>
        ${Object.keys(declared).length > 0 && html`<h2>Parameters</h2><${ParamFields} params=${declared} edits=${form.params} onEdit=${(params) => set({ params })} />`}
        <${Fault} error=${error ?? checked.refusal} />
        <div role="status">
          ${checked.problems.length > 0 && html`<div class="banner failed"><${Problems} problems=${checked.problems} onPick=${select} /></div>`}
          ${checked.valid && html`<div class="banner succeeded">${checked.name} is valid.${checked.notes.length > 0 && html`<${Problems} problems=${checked.notes} onPick=${select} />`}</div>`}
        </div>
        <div class="actions"><button class="primary" disabled=${busy || checked.problems.length > 0}>Run it</button></div>
      </aside>
    </form>`;
}
