// The dashboard's entry point: the header, and the choice of page. Read this file first, and then
// core/hooks.js and run/run.js.
import { call, connection, isUnanswered, setLost } from "./core/api.js";
import { keepFocus } from "./core/focus.js";
import { useClock, useLoaded } from "./core/hooks.js";
import { paths } from "./core/paths.js";
import { current, go } from "./core/route.js";
import { keepScrollPositions } from "./core/scrolling.js";
import { hasRole, isTeam, session, settleProject, shownProject } from "./core/session.js";
import { Audit } from "./pages/audit.js";
import { Compare } from "./pages/compare.js";
import { Home } from "./pages/home.js";
import { Pipeline } from "./pages/pipeline.js";
import { Pipelines } from "./pages/pipelines.js";
import { Pools } from "./pages/pools.js";
import { Runs } from "./pages/runs.js";
import { ConfirmTerminal, SignIn, finishSignIn, signOut } from "./pages/signin.js";
import { Submit } from "./pages/submit.js";
import { Empty, LoadFault } from "./parts/basics.js";
import { Run } from "./run/run.js";
import { html, render, useEffect, useRef, useState } from "./vendor/libraries.js";

const SECTIONS = { "": "Home", runs: "Runs", pipelines: "Pipelines", pools: "Pools", audit: "Audit", submit: "Submit" };
const PAGES = { runs: Runs, compare: Compare, pipelines: Pipelines, pools: Pools, audit: Audit, submit: Submit };
const HEARTBEAT_MS = 5000;

const isOffered = (name) => ({ audit: isTeam(), submit: hasRole("runner") })[name] ?? true;

function Page() {
  const { page, id, query } = current();
  if (page === "login") return html`<${ConfirmTerminal} key=${query.code} code=${query.code} />`;
  if (!shownProject())
    return html`<${Empty}>You are signed in as ${session.caller.name}, and have no role in any project. Ask an admin for one.<//>`;
  if (page === "submit" && !hasRole("runner"))
    return html`<${Empty}>Submitting needs the role runner in ${shownProject()}.<//>`;
  if (page === "runs" && id) return html`<${Run} key=${id} id=${id} query=${query} />`;
  if (page === "pipelines" && id) return html`<${Pipeline} key=${id} name=${id} query=${query} />`;
  return html`<${Object.hasOwn(PAGES, page) ? PAGES[page] : Home} query=${query} />`;
}

function ProjectChoice({ section }) {
  const names = [...new Set([...Object.keys(session.caller.projects), shownProject()])].filter(Boolean);
  function choose({ target }) {
    go(`#/${section}`);
    session.project = target.value;
  }
  if (names.length < 2) return html`<span class="tag project" title="Project">${names[0]}</span>`;
  return html`<select aria-label="Project" value=${shownProject()} onChange=${choose}>${names.map((name) => html`<option>${name}</option>`)}</select>`;
}

/** Asks who is signed in. The request is repeated anyway, so it also shows if the gateway hangs. */
async function heartbeat() {
  const timer = setTimeout(() => setLost(true), HEARTBEAT_MS);
  try {
    const caller = await call(paths.me());
    setLost(false);
    return caller;
  } catch (error) {
    setLost(isUnanswered(error));
    throw error;
  } finally {
    clearTimeout(timer);
  }
}

/** It is drawn anew for each token, so that nothing of one person's is shown to the next. */
function App() {
  const { data: caller, error } = useLoaded(session.token, heartbeat, useClock(HEARTBEAT_MS));
  if (caller) settleProject((session.caller = caller));
  document.documentElement.dataset.theme = session.theme;
  const otherTheme = session.theme === "dark" ? "light" : "dark";
  const { page, id } = current();
  const section = page === "compare" ? "runs" : Object.hasOwn(SECTIONS, page) ? page : "";
  document.title = `${(section === page && id) || (page === "compare" ? "Compare" : SECTIONS[section])} · Refloat`;

  const main = useRef(/** @type {HTMLElement | null} */ (null));
  const toMain = () => main.current?.focus({ preventScroll: true });
  return html`
    <button class="skip" onClick=${toMain}>Skip to the page</button>
    <header class="top">
      <a class="brand" href="#/"><img src="dashboard/icon.svg" alt="" /> Refloat</a>
      ${caller && isTeam() && html`<${ProjectChoice} section=${section} />`}
      <nav aria-label="Main">
        ${
          caller &&
          Object.keys(SECTIONS)
            .filter(isOffered)
            .map((name) => html`<a href="#/${name}" aria-current=${name === section}>${SECTIONS[name]}</a>`)
        }
      </nav>
      ${caller && isTeam() && html`<span class="muted caller">${caller.name}</span>`}
      <button class="quiet" onClick=${() => (session.theme = otherTheme)}>${otherTheme === "dark" ? "Dark" : "Light"} theme</button>
      ${caller && html`<button class="quiet" onClick=${signOut}>Sign out</button>`}
    </header>
    ${
      session.token &&
      connection.isLost &&
      html`<p class="outage" role="alert">
      <b>${error?.message ?? "The gateway does not answer."}</b> What you see may be out of date. The page goes on trying.
    </p>`
    }
    <main ref=${main} tabindex="-1">
      <${LoadFault} error=${!caller && error} />
      ${caller && html`<${Page} key=${shownProject()} />`}
      ${!session.token && html`<${SignIn} />`}
    </main>`;
}

function Root() {
  const [, redraw] = useState({});
  useEffect(() => {
    // Going back to another project changes more than the hash, which makes only a `popstate`.
    // A change of the storage is how this tab learns that another one has signed in or out.
    for (const name of ["hashchange", "popstate", "session", "storage"])
      addEventListener(name, () => finishSignIn().then(() => redraw({})));
  }, []);
  return html`<${App} key=${session.token} />`;
}

await finishSignIn();
keepScrollPositions();
keepFocus();
render(html`<${Root} />`, document.body);
