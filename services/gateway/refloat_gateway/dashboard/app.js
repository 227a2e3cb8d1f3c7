// The dashboard's entry point: the header, and the choice of page. Read this file first, and then
// api.js and run.js.
import { useClock, useData } from "./api.js";
import { Audit } from "./audit.js";
import { Fault } from "./parts.js";
import { Pipeline } from "./pipeline.js";
import { Pipelines } from "./pipelines.js";
import { Pools } from "./pools.js";
import { current, go } from "./route.js";
import { Run } from "./run.js";
import { Runs } from "./runs.js";
import { hasRole, isTeam, session, settleProject, shownProject } from "./session.js";
import { ConfirmTerminal, SignIn, finishSignIn, signOut } from "./signin.js";
import { Submit } from "./submit.js";
import { html, render, useEffect, useState } from "./vendor/libraries.js";

const PAGES = { runs: "Runs", pipelines: "Pipelines", pools: "Pools", audit: "Audit", submit: "Submit" };

const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

const isOffered = (name) => ({ audit: isTeam(), submit: hasRole("runner") })[name] ?? true;

function Page({ theme }) {
  const { page, id, query } = current();
  if (page === "login") return html`<${ConfirmTerminal} key=${query.code} code=${query.code} />`;
  if (!shownProject()) return html`<p class="card empty">You are signed in as ${session.caller.name}, and have no role in any project. Ask an admin for one.</p>`;
  if (page === "submit" && !hasRole("runner")) return html`<p class="card empty">Submitting needs the role runner in ${shownProject()}.</p>`;
  if (page === "runs" && id) return html`<${Run} key=${id} id=${id} query=${query} theme=${theme} />`;
  if (page === "pipelines") return id ? html`<${Pipeline} key=${id} name=${id} query=${query} />` : html`<${Pipelines} query=${query} />`;
  return html`<${{ pools: Pools, audit: Audit, submit: Submit }[page] ?? Runs} query=${query} />`;
}

function ProjectChoice({ section }) {
  const names = [...new Set([...Object.keys(session.caller.projects), shownProject()])].filter(Boolean);
  const choose = ({ target }) => (go(`#/${section}`), (session.project = target.value));
  if (names.length < 2) return html`<span class="project" title="Project">${names[0]}</span>`;
  return html`<select aria-label="Project" value=${shownProject()} onChange=${choose}>${names.map((name) => html`<option>${name}</option>`)}</select>`;
}

// It is drawn anew for each token, so that nothing of one person's is shown to the next.
function App() {
  const [theme, setTheme] = useState(localStorage.getItem("theme") ?? systemTheme());
  const { data: caller, error } = useData(session.token && "me", useClock(15_000));
  if ((session.caller = caller)) settleProject(caller);
  document.documentElement.dataset.theme = theme;
  const other = theme === "dark" ? "light" : "dark";
  const { page, id } = current();
  const section = Object.hasOwn(PAGES, page) ? page : "runs";
  document.title = `${(["runs", "pipelines"].includes(page) && id) || PAGES[section]} · Refloat`;
  return html`
    <header class="top">
      <a class="brand" href="#/runs"><img src="dashboard/icon.svg" alt="" /> Refloat</a>
      ${caller && isTeam() && html`<${ProjectChoice} section=${section} />`}
      <nav aria-label="Main">
        ${caller && Object.keys(PAGES).filter(isOffered).map((name) => html`<a href="#/${name}" aria-current=${name === section}>${PAGES[name]}</a>`)}
      </nav>
      ${caller && isTeam() && html`<span class="muted caller">${caller.name}</span><button onClick=${signOut}>Sign out</button>`}
      <button onClick=${() => (localStorage.setItem("theme", other), setTheme(other))}>${other === "dark" ? "Dark" : "Light"} theme</button>
    </header>
    <main>
      <${Fault} error=${!caller && error} />
      ${caller && html`<${Page} key=${shownProject()} theme=${theme} />`}
      ${!session.token && html`<${SignIn} />`}
    </main>`;
}

function Root() {
  const [, redraw] = useState();
  useEffect(() => {
    // A change of the storage is how this tab learns that another one has signed in or out.
    for (const name of ["hashchange", "session", "storage"]) addEventListener(name, () => finishSignIn().then(() => redraw({})));
  }, []);
  return html`<${App} key=${session.token} />`;
}

await finishSignIn();
render(html`<${Root} />`, document.body);
