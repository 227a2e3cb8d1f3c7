// The dashboard's entry point: the header, the choice of page, and signing in. Read this file
// first, and then api.js and run.js.
import { address, session, useAction } from "./api.js";
import { Fault } from "./parts.js";
import { Pipeline } from "./pipeline.js";
import { Pipelines } from "./pipelines.js";
import { Pools } from "./pools.js";
import { current, swap } from "./route.js";
import { Run } from "./run.js";
import { Runs } from "./runs.js";
import { Submit } from "./submit.js";
import { html, render, useEffect, useState } from "./vendor/libraries.js";

const PAGES = { runs: "Runs", pipelines: "Pipelines", pools: "Pools", submit: "Submit" };

const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

function SignIn() {
  const [act, { error }] = useAction();
  const [token, setToken] = useState("");
  const check = act(async () => {
    const reply = await fetch("api/v1/token", { headers: { Authorization: `Bearer ${token.trim()}` } });
    if (!reply.ok) throw new Error("That is not this gateway's token.");
    session.token = token.trim();
  });
  return html`<form class="card narrow" onSubmit=${check}>
    <h1>Sign in</h1>
    <p>Run <code>refloat ui</code> where the gateway is, or enter its token. That is <code>REFLOAT_HTTP_TOKEN</code>, or the file <code>gateway/token</code> in its home.</p>
    <input type="password" aria-label="Token" autocomplete="current-password" autofocus required value=${token} onInput=${(e) => setToken(e.target.value)} />
    <${Fault} error=${error} />
    <div class="actions"><button class="primary">Sign in</button></div>
  </form>`;
}

function App() {
  const [, redraw] = useState();
  const [theme, setTheme] = useState(localStorage.getItem("theme") ?? systemTheme());
  useEffect(() => {
    for (const name of ["hashchange", "session"]) addEventListener(name, () => redeemTicket().then(() => redraw({})));
  }, []);
  document.documentElement.dataset.theme = theme;
  const other = theme === "dark" ? "light" : "dark";
  const { page, id, query } = current();
  const section = Object.hasOwn(PAGES, page) ? page : "runs";
  document.title = `${(["runs", "pipelines"].includes(page) && id) || PAGES[section]} · Refloat`;
  let content = html`<${Runs} query=${query} />`;
  if (page === "runs" && id) content = html`<${Run} key=${id} id=${id} query=${query} theme=${theme} />`;
  if (page === "pipelines") content = id ? html`<${Pipeline} key=${id} name=${id} query=${query} />` : html`<${Pipelines} query=${query} />`;
  if (page === "pools") content = html`<${Pools} />`;
  if (page === "submit") content = html`<${Submit} query=${query} />`;
  return html`
    <header class="top">
      <a class="brand" href="#/runs"><img src="dashboard/icon.svg" alt="" /> Refloat</a>
      <nav aria-label="Main">
        ${Object.entries(PAGES).map(([name, title]) => html`<a href="#/${name}" aria-current=${name === section}>${title}</a>`)}
      </nav>
      <button onClick=${() => (localStorage.setItem("theme", other), setTheme(other))}>${other === "dark" ? "Dark" : "Light"} theme</button>
    </header>
    <main>${session.token ? content : html`<${SignIn} />`}</main>`;
}

// `refloat ui` opens a link with a ticket. This removes it from the address, and gets the token.
async function redeemTicket() {
  const { signin } = current().query;
  if (!signin) return;
  swap({ signin: null });
  const reply = await fetch(address("api/v1/token", { ticket: signin }));
  if (reply.ok) session.token = await reply.json();
}

await redeemTicket();
render(html`<${App} />`, document.body);
