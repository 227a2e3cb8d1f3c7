// Calls the gateway's HTTP API, and has the Preact hooks that keep a page up to date with it.
import { session } from "./session.js";
import { useEffect, useMemo, useRef, useState } from "./vendor/libraries.js";

const REFRESH_MS = 300;
const TIMEOUT_MS = 120_000; // Longer than the gateway itself waits for any service.
const NO_ANSWER = "The gateway does not answer.";

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const runPath = (id, rest = "", query = {}) => address(`runs/${encodeURIComponent(id)}${rest}`, query);

export const pipelinePath = (name, rest = "", query = {}) => address(`pipelines/${encodeURIComponent(name)}${rest}`, query);

// Returns the response, or throws an Error with the gateway's `status`, `code` and `problems`. A
// token that is refused is forgotten. A `body` that is text is sent as it is.
export async function request(path, { method = "GET", body, signal, key, token = session.token } = {}) {
  const headers = { ...(token && { Authorization: `Bearer ${token}` }), "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  const url = new URL(`api/v1/${path}`, location);
  if (session.project) url.searchParams.set("project", session.project);
  const reply = await fetch(url, { method, headers, signal, body: typeof body === "object" ? JSON.stringify(body) : body }).catch(() => {
    throw new Error(NO_ANSWER);
  });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => ({}));
  // The code is `too_many` in place of `unauthorized` once many sign-ins from here have failed.
  if (["unauthorized", "too_many"].includes(refusal.error?.code) && token && token === session.token && path !== "auth/finish") session.token = null;
  const error = new Error(refusal.error?.message ?? `The gateway answered ${reply.status}.`);
  throw Object.assign(error, { status: reply.status, code: refusal.error?.code, problems: refusal.problems ?? [] });
}

// Whether a request failed without an answer. It may still have been carried out, so it must be
// sent again unchanged.
export const isUnanswered = (error) => [undefined, "unreachable"].includes(error.code);

const randomId = (bytes) => [...crypto.getRandomValues(new Uint8Array(bytes))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

// Makes a reviver for JSON.parse. JavaScript rounds large integers, and does not tell 1.0 from 1.
// If `exact` accepts such a number, it is kept as raw JSON, which JSON.stringify writes unchanged.
const exactNumberReviver = (exact) => (_, value, { source } = {}) =>
  typeof value === "number" && source && source !== `${value}` && exact(source) ? JSON.rawJSON(source) : value;

export const allNumbers = () => true;
export const largeIntegers = (source) => /^-?\d+$/.test(source);

// Makes a request and returns its body. `exact` is `allNumbers` or `largeIntegers`, and says which
// numbers to keep as raw JSON. Those can be shown, but not calculated with.
export async function call(path, { exact, ...options } = {}) {
  const reply = await request(path, options);
  if (reply.status === 204) return;
  const text = await reply.text().catch(() => {
    throw new Error(NO_ANSWER);
  });
  return reply.headers.get("Content-Type")?.includes("json") ? JSON.parse(text, exact && exactNumberReviver(exact)) : text;
}

export const post = (path, body) => call(path, { method: "POST", body, signal: AbortSignal.timeout(TIMEOUT_MS) });

// Returns a function like `post` for a request that changes something. It keeps its Idempotency-Key
// until an answer comes, so sending again after a lost reply cannot carry the request out twice. A
// new `subject`, such as another run, gets a new key.
export function useChange(subject) {
  const pending = useMemo(() => ({}), [subject]);
  return async (path, body, method = "POST") => {
    pending.key ??= randomId(16);
    try {
      const answer = await call(path, { method, body, key: pending.key, signal: AbortSignal.timeout(TIMEOUT_MS) });
      pending.key = null;
      return answer;
    } catch (error) {
      if (!isUnanswered(error)) pending.key = null;
      if (error.code === "key_reused") error.message = "What you sent earlier did arrive. Send this only if you want it as well.";
      throw error;
    }
  };
}

// A link cannot send the token as a header, so it gets a ticket that is valid for this one address.
export async function download(path) {
  const ticket = await call(address("tickets", { target: `/api/v1/${path}` }), { method: "POST" });
  Object.assign(document.createElement("a"), { href: `api/v1/${path}&ticket=${ticket}`, download: "" }).click();
}

// Fetches `path`, and again whenever `tick` changes. Returns { data, error }. Only one request is
// in flight at a time: ticks that come during it cause one more request afterwards.
export function useData(path, tick = 0, { exact } = {}) {
  const [result, setResult] = useState({});
  const reader = useRef();
  useEffect(() => {
    let isObsolete = false, busy = false, stale = false;
    reader.current = async () => {
      stale = true;
      if (busy || !path) return;
      for (busy = true; stale && !isObsolete; ) {
        stale = false;
        const outcome = await call(path, { exact }).then((data) => ({ data }), (error) => ({ error }));
        if (!isObsolete) setResult((last) => ({ path, data: last.path === path ? last.data : undefined, ...outcome }));
      }
      busy = false;
    };
    return () => (isObsolete = true);
  }, [path]);
  useEffect(() => void reader.current(), [path, tick]);
  return result.path === path ? result : {};
}

// A counter that goes up at this interval while the tab is visible. With 0 it stands still.
export function useClock(milliseconds) {
  const [tick, setTick] = useState(0);
  useEffect(() => {
    const timer = milliseconds && setInterval(() => document.hidden || setTick((n) => n + 1), milliseconds);
    return () => clearInterval(timer);
  }, [milliseconds]);
  return tick;
}

// Calls `changed` when the run has events after `seq`, a few times a second at most. The events are
// not parsed. They only tell the page to fetch its data again.
export function useEvents(id, seq, changed) {
  const seen = useRef();
  seen.current = seq;
  useEffect(() => {
    if (seq === undefined) return;
    let stop, timer;
    const refreshSoon = () => (timer ??= setTimeout(() => ((timer = null), changed()), REFRESH_MS));
    async function listen({ signal }) {
      while (!signal.aborted) {
        try {
          const reply = await request(runPath(id, "/events", { after: seen.current, stay: true }), { signal });
          const reader = reply.body.getReader();
          // A keep-alive has three bytes, so anything longer holds an event.
          for (let piece; !(piece = await reader.read()).done; ) if (piece.value.length > 3) refreshSoon();
        } catch {
          // The refresh below makes the page fetch its data, and that request shows the error.
        }
        if (!signal.aborted) refreshSoon();
        await new Promise((resume) => setTimeout(resume, 2000));
      }
    }
    // A browser opens only six connections to a host, so a hidden tab closes its event stream.
    function follow() {
      stop?.abort();
      if (!document.hidden) listen((stop = new AbortController()));
    }
    follow();
    document.addEventListener("visibilitychange", follow);
    return () => (document.removeEventListener("visibilitychange", follow), stop?.abort(), clearTimeout(timer));
  }, [id, seq === undefined]);
}

// Returns [act, { busy, error }]. `act(work)` makes a button's handler, whose progress and failure
// the page can show. A second click can come before the button is drawn as disabled, and is
// ignored.
export function useAction() {
  const [state, setState] = useState({});
  const underWay = useRef(false);
  const act = (work) => async (event) => {
    event?.preventDefault();
    if (underWay.current) return;
    underWay.current = true;
    setState({ busy: true });
    setState(await work().then(() => ({}), (error) => ({ error })));
    underWay.current = false;
  };
  return [act, state];
}
