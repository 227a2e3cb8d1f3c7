// Signing in and out: through the provider, with a token, with the link of `refloat ui`, and on
// behalf of a terminal.
import { call, post } from "../core/api.js";
import { useAction, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { current, swap } from "../core/route.js";
import { session } from "../core/session.js";
import { forgetAllForms } from "../forms/memory.js";
import { Fault } from "../parts/basics.js";
import { html, useState } from "../vendor/libraries.js";

let failure; // What went wrong with the last sign-in or sign-out.

// The attempt stays in this tab's own storage, so a link from elsewhere cannot finish a sign-in.
async function goToProvider() {
  const { url, attempt } = await post("auth/start", { afresh: localStorage.getItem("signed-out") !== null });
  sessionStorage.setItem("sign-in", JSON.stringify({ attempt, from: location.search + location.hash }));
  location.assign(url);
}

async function returnFromProvider(answer) {
  const { attempt = "", from = "" } = JSON.parse(sessionStorage.getItem("sign-in") ?? "null") ?? {};
  sessionStorage.removeItem("sign-in");
  history.replaceState(null, "", location.pathname + from);
  try {
    if (!attempt) throw new Error("This sign-in began in another tab. Sign in again.");
    const token = await post("auth/finish", { attempt, answer });
    localStorage.removeItem("signed-out");
    [failure, session.token] = [null, token];
  } catch (error) {
    failure = error;
  }
}

// Finishes a sign-in that the address holds, and removes it from there.
export async function finishSignIn() {
  const { page, query } = current();
  if (page === "signed-in") return returnFromProvider(query);
  if (!query.signin) return;
  swap({ signin: null });
  const reply = await fetch("api/v1/token", { headers: { Authorization: `Ticket ${query.signin}` } }).catch(() => null);
  if (reply?.ok) [failure, session.token] = [null, await reply.json()];
  else if (reply) failure = new Error("This link's sign-in has expired. Run `refloat ui` again for a new one.");
}

// The browser forgets the token in any case, because the next person here must not have it.
export async function signOut() {
  const stillLasts = (error) =>
    new Error(`The session is forgotten here, but lasts until it expires. ${error.message}`);
  failure = session.caller.is_trusted ? null : await post("auth/sign-out").then(() => null, stillLasts);
  forgetAllForms();
  localStorage.setItem("signed-out", "");
  session.token = null;
  session.project = null;
}

function TokenForm({ isOnlyWay }) {
  const [token, setToken] = useState("");
  const [act, { error }] = useAction(token);
  const check = act(async () => {
    // A browser would refuse such a header with an error of its own.
    if (!/^[ -~]+$/.test(token.trim())) throw new Error("That is not a token. Copy it again, with nothing around it.");
    await call("me", { token: token.trim() }).catch((error) => {
      throw error.status === 401 ? new Error("That is not this gateway's token, or it is no longer valid.") : error;
    });
    [failure, session.token] = [null, token.trim()];
  });
  return html`<form onSubmit=${check}>
    ${isOnlyWay && html`<p>Run <code>refloat ui</code> where the gateway is, or enter its token. That is <code>REFLOAT_HTTP_TOKEN</code>, or the file <code>gateway/token</code> in its home.</p>`}
    <input type="password" aria-label="Token" autocomplete="current-password" autofocus=${isOnlyWay} required value=${token} onInput=${(e) => setToken(e.target.value)} />
    <${Fault} error=${error} />
    <div class="actions"><button class=${isOnlyWay ? "primary" : ""}>${isOnlyWay ? "Sign in" : "Use this token"}</button></div>
  </form>`;
}

export function SignIn() {
  const { data, error: unknown } = useData(paths.auth());
  const [act, { busy, error }] = useAction();
  return html`<section class="card narrow">
    <h1>Sign in</h1>
    <${Fault} error=${unknown ?? error ?? failure} />
    ${data?.oidc === false && html`<${TokenForm} isOnlyWay />`}
    ${
      data?.oidc &&
      html`
      <p><button class="primary" autofocus disabled=${busy} onClick=${act(goToProvider)}>Continue with single sign-on</button></p>
      <details><summary>Use a token instead</summary><${TokenForm} /></details>`
    }
  </section>`;
}

// The page that `refloat login` opens. Whoever made the link gets the session, hence the warning.
export function ConfirmTerminal({ code }) {
  const [act, { busy, error }] = useAction();
  const [isDone, setDone] = useState(false);
  if (isDone)
    return html`<section class="card narrow"><h1>The terminal is signed in</h1><p>You can close this tab.</p></section>`;
  return html`<section class="card narrow">
    <h1>Sign a terminal in?</h1>
    <p>It will act as <b>${session.caller.name}</b>. Confirm only if you have just run <code>refloat login</code> yourself, and it shows this code:</p>
    <p class="code">${code}</p>
    <p>If somebody sent you this link, do not confirm. It would let them act as you.</p>
    <${Fault} error=${error} />
    <div class="actions">
      <a class="button" href="#/">Do not sign it in</a>
      <button class="primary" disabled=${busy} onClick=${act(() => post("auth/confirm", { code }).then(() => setDone(true)))}>Confirm</button>
    </div>
  </section>`;
}
