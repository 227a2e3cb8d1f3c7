// A real OpenID Connect provider on loopback, which prints its issuer. A test changes `state` by a
// POST to /state. Its login page asks only for a name.
import { generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";
import Provider from "oidc-provider";

// people   the claims of each account, by its name
// client   the client's registration
// seconds  how long an ID token lasts
// forged   how each ID token is altered once it is made: { claims, alg, isOtherKey }
// rotate   set to replace the signing key, and to withdraw the old one
const state = { people: {}, client: {}, seconds: 3600, forged: null, rotate: true };
const newKey = () => ({ kid: randomUUID(), ...generateKeyPairSync("rsa", { modulusLength: 2048 }) });
const otherKey = newKey();
let key, provider, handle;

function forge(token) {
  const { claims, alg = "RS256", isOtherKey } = state.forged;
  const payload = { ...JSON.parse(Buffer.from(token.split(".")[1], "base64url")), ...claims };
  const signed = [{ alg, kid: key.kid }, payload].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  const signature = alg === "none" ? "" : sign("sha256", Buffer.from(signed), (isOtherKey ? otherKey : key).privateKey).toString("base64url");
  return `${signed}.${signature}`;
}

function restart() {
  if (state.rotate) [key, state.rotate] = [newKey(), false];
  provider = new Provider(issuer, {
    clients: [{ client_id: "refloat", grant_types: ["authorization_code", "refresh_token"], ...state.client }],
    jwks: { keys: [{ ...key.privateKey.export({ format: "jwk" }), kid: key.kid }] },
    cookies: { keys: ["only for tests"] },
    claims: { email: ["email", "email_verified"], groups: ["groups"] },
    features: { devInteractions: { enabled: false } },
    rotateRefreshToken: true,
    pkce: { required: () => true },
    ttl: { IdToken: state.seconds, AccessToken: state.seconds + 30, RefreshToken: 3600, Interaction: 3600, Session: 3600, Grant: 3600 },
    findAccount: (_, id) => state.people[id] && { accountId: id, claims: () => ({ sub: id, ...state.people[id] }) },
    renderError: (context, error) => (context.body = JSON.stringify(error)),
  });
  provider.use(async (context, next) => {
    await next();
    if (state.forged && context.body?.id_token) context.body.id_token = forge(context.body.id_token);
  });
  handle = provider.callback();
}

async function interact(request, response) {
  const { prompt, params, session } = await provider.interactionDetails(request, response);
  if (prompt.name === "login" && request.method === "GET") {
    return response.setHeader("Content-Type", "text/html").end('<form method="post"><input name="login" aria-label="Account"><button>Log in</button></form>');
  }
  const accountId = prompt.name === "login" ? new URLSearchParams(await text(request)).get("login") : session.accountId;
  if (!state.people[accountId]) return provider.interactionFinished(request, response, { error: "access_denied", error_description: "no such account" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const server = createServer(async (request, response) => {
  if (request.url.startsWith("/interaction/")) return interact(request, response);
  if (request.url !== "/state") return handle(request, response);
  Object.assign(state, await json(request));
  restart();
  response.end();
});
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;
console.log(issuer);
