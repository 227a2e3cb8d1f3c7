// Calls the gateway's HTTP API. hooks.js keeps a page up to date with it.
import { address } from "./paths.js";
import { announce, session } from "./session.js";

const TIMEOUT_MS = 120_000; // Longer than the gateway itself waits for any service.
const CUT_SHORT = "The file could not be read to its end. If it is still so after a reload, it is damaged.";
const NO_ANSWER = "The gateway does not answer.";

/** Whether what the pages show may be out of date, because the gateway is down or hangs. */
export const connection = { isLost: false };

export function setLost(isLost) {
  if (connection.isLost === isLost) return;
  connection.isLost = isLost;
  announce();
}

/** @returns {never} */
export function noAnswer() {
  throw new Error(NO_ANSWER);
}

/**
 * Returns the response, or throws a `Trouble`. A token that is refused is forgotten. A `body` that
 * is text is sent as it is.
 * @param {string} path
 * @param {{ method?: string, body?: object | string, signal?: AbortSignal, key?: string, token?: string | null }} options
 */
export async function request(path, { method = "GET", body, signal, key, token = session.token } = {}) {
  const headers = {
    "Content-Type": "application/json",
    ...(token && { Authorization: `Bearer ${token}` }),
    ...(key && { "Idempotency-Key": key }),
  };
  const url = new URL(`api/v1/${path}`, location.href);
  if (session.project) url.searchParams.set("project", session.project);
  const text = typeof body === "object" ? JSON.stringify(body) : body;
  const reply = await fetch(url, { method, headers, signal, body: text }).catch(noAnswer);
  if (reply.ok) return reply;
  const { error, problems = [] } = await reply.json().catch(() => ({}));
  // The code is `too_many` in place of `unauthorized` once many sign-ins from here have failed.
  const isTurnedAway = ["unauthorized", "too_many"].includes(error?.code) && path !== "auth/finish";
  if (isTurnedAway && token && token === session.token) session.token = null;
  throw Object.assign(new Error(error?.message ?? fromProxy(reply.status)), {
    status: reply.status,
    code: error?.code,
    problems,
  });
}

/** What to say of an answer that has no error of the gateway's in it. */
function fromProxy(status) {
  if (status === 413) return "The proxy in front of the gateway refuses a request of this size. Have it allow 64 MiB.";
  if ([502, 503, 504].includes(status)) return `${NO_ANSWER} The proxy in front of it cannot reach it.`;
  return `The request has failed with the status ${status}. The gateway's log may say why.`;
}

/**
 * Whether a request failed without an answer. It may still have been carried out, so it must be
 * sent again unchanged.
 * @param {Trouble} error
 */
export const isUnanswered = (error) => error.code === undefined || error.code === "unreachable";

// JavaScript rounds large integers, and does not tell 1.0 from 1. If `exact` accepts such a number,
// it is kept as raw JSON, which JSON.stringify writes unchanged.
const keeping = (exact) => (_, value, context) => {
  const source = context?.source;
  return typeof value === "number" && source && source !== `${value}` && exact(source) ? JSON.rawJSON(source) : value;
};

export const allNumbers = () => true;
export const largeIntegers = (source) => /^-?\d+$/.test(source);

/**
 * Makes a request and returns its body. `exact` is `allNumbers` or `largeIntegers`, and says which
 * numbers to keep as raw JSON. Those need `toNumber` before they can be calculated with.
 * @template [T=any]
 * @param {Path<T>} path
 * @param {Parameters<typeof request>[1] & { exact?: (source: string) => boolean }} options
 * @returns {Promise<T>}
 */
export async function call(path, { exact, ...options } = {}) {
  const reply = await request(path, { signal: AbortSignal.timeout(TIMEOUT_MS), ...options });
  const text = await reply.text().catch(noAnswer);
  const type = reply.headers.get("Content-Type") ?? "";
  if (type.includes("html")) throw new Error("Something other than the gateway has answered. Reload the page.");
  return text && type.includes("json") ? JSON.parse(text, exact && keeping(exact)) : /** @type {T} */ (text);
}

export const post = (path, body) => call(path, { method: "POST", body });

const randomId = () =>
  [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

/**
 * Returns a function like `post` for a request that changes something. It keeps its Idempotency-Key
 * in `pending` until an answer comes, so sending again after a lost reply cannot carry the request
 * out twice.
 * @param {{ key?: string }} pending
 */
export function onlyOnce(pending) {
  return async (path, body, method = "POST") => {
    pending.key ??= randomId();
    try {
      const answer = await call(path, { method, body, key: pending.key });
      pending.key = undefined;
      return answer;
    } catch (error) {
      if (!isUnanswered(error)) pending.key = undefined;
      if (error.code === "key_reused")
        error.message = "What you sent earlier did arrive. Send this only if you want it as well.";
      throw error;
    }
  };
}

/** The first `most` bytes of an answer, or a few more. The rest is not fetched. */
export async function readStart(path, most, signal) {
  const reader = /** @type {ReadableStream<Uint8Array<ArrayBuffer>>} */ (
    (await request(path, { signal })).body
  ).getReader();
  const pieces = [];
  for (let size = 0; size < most;) {
    const { done, value } = await reader
      .read()
      .catch(() => Promise.reject(Object.assign(new Error(CUT_SHORT), { code: "store" })));
    if (done) break;
    pieces.push(value);
    size += value.length;
  }
  await reader.cancel();
  return new Blob(pieces).slice(0, most);
}

/**
 * A link cannot send the token as a header, so it gets a ticket that is valid for this one address.
 * The request is tried first, because a browser would save a refusal as if it were the file.
 */
export async function download(path) {
  await readStart(path, 0);
  const ticket = await post(address("tickets", { target: `/api/v1/${path}` }));
  const href = `api/v1/${path}${path.includes("?") ? "&" : "?"}${new URLSearchParams({ ticket })}`;
  Object.assign(document.createElement("a"), { href, download: "" }).click();
}
