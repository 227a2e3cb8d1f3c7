// The HTTP API, and hooks that keep a page up to date with it.
import { useEffect, useRef, useState } from "./vendor/libraries.js";

const REFRESH_MS = 300;
const PATIENCE_MS = 120_000; // Longer than the gateway itself waits for any service.
const NO_ANSWER = "The gateway does not answer.";

export const session = {
  get token() {
    return localStorage.getItem("token");
  },
  set token(value) {
    value ? localStorage.setItem("token", value) : localStorage.removeItem("token");
    dispatchEvent(new Event("session"));
  },
};

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const runPath = (id, rest = "", query = {}) => address(`runs/${encodeURIComponent(id)}${rest}`, query);

export async function request(path, { method = "GET", body, signal } = {}) {
  const headers = { Authorization: `Bearer ${session.token}`, "Content-Type": "application/json" };
  const reply = await fetch(`api/v1/${path}`, { method, headers, signal, body: body && JSON.stringify(body) }).catch(() => {
    throw new Error(NO_ANSWER);
  });
  if (reply.ok) return reply;
  if (reply.status === 401) session.token = null;
  const refusal = await reply.json().catch(() => ({}));
  const error = new Error(refusal.error?.message ?? `The gateway answered ${reply.status}.`);
  throw Object.assign(error, { code: refusal.error?.code, problems: refusal.problems ?? [] });
}

// Whether a request may have been carried out although it failed, so that it can be sent again.
export const isUnanswered = (error) => [undefined, "unreachable"].includes(error.code);

export const randomId = (bytes) => [...crypto.getRandomValues(new Uint8Array(bytes))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

// JavaScript rounds a large integer, and takes 1.0 for 1. Such a number stays the text that it
// came as, which JSON.stringify writes out unchanged.
const keeping = (exact) => (_, value, { source } = {}) =>
  typeof value === "number" && source && source !== `${value}` && exact(source) ? JSON.rawJSON(source) : value;

export const allNumbers = () => true;
export const largeIntegers = (source) => /^-?\d+$/.test(source);

// `exact` says which numbers to keep in that way. They can be shown, but not calculated with.
export async function call(path, { exact, ...options } = {}) {
  const reply = await request(path, options);
  if (reply.status === 204) return;
  const text = await reply.text().catch(() => {
    throw new Error(NO_ANSWER);
  });
  return reply.headers.get("Content-Type")?.includes("json") ? JSON.parse(text, exact && keeping(exact)) : text;
}

export const post = (path, body) => call(path, { method: "POST", body, signal: AbortSignal.timeout(PATIENCE_MS) });

// A link cannot carry the token, so it gets a ticket for its one address.
export async function download(path) {
  const ticket = await call(address("tickets", { target: `/api/v1/${path}` }), { method: "POST" });
  Object.assign(document.createElement("a"), { href: `api/v1/${path}&ticket=${ticket}`, download: "" }).click();
}

// What is at `path`, read again when `tick` changes. One request is under way at a time.
export function useData(path, tick = 0, { exact } = {}) {
  const [result, setResult] = useState({});
  const reader = useRef();
  useEffect(() => {
    let gone = false, busy = false, stale = false;
    reader.current = async () => {
      stale = true;
      if (busy || !path) return;
      for (busy = true; stale && !gone; ) {
        stale = false;
        const outcome = await call(path, { exact }).then((data) => ({ data }), (error) => ({ error }));
        if (!gone) setResult((last) => ({ path, data: last.path === path ? last.data : undefined, ...outcome }));
      }
      busy = false;
    };
    return () => (gone = true);
  }, [path]);
  useEffect(() => void reader.current(), [path, tick]);
  return result.path === path ? result : {};
}

export function useClock(milliseconds) {
  const [tick, setTick] = useState(0);
  useEffect(() => {
    const timer = milliseconds && setInterval(() => document.hidden || setTick((n) => n + 1), milliseconds);
    return () => clearInterval(timer);
  }, [milliseconds]);
  return tick;
}

// Calls `changed` when the run has events after `seq`, a few times a second at most.
export function useEvents(id, seq, changed) {
  const seen = useRef();
  seen.current = seq;
  useEffect(() => {
    if (seq === undefined) return;
    let stop, timer;
    const soon = () => (timer ??= setTimeout(() => ((timer = null), changed()), REFRESH_MS));
    async function listen({ signal }) {
      while (!signal.aborted) {
        try {
          const reply = await request(runPath(id, "/events", { after: seen.current, stay: true }), { signal });
          const reader = reply.body.getReader();
          for (let piece; !(piece = await reader.read()).done; ) if (piece.value.length > 3) soon();
        } catch {
          // The page's own request, which follows, shows what is wrong.
        }
        if (!signal.aborted) soon();
        await new Promise((resume) => setTimeout(resume, 2000));
      }
    }
    // A browser has only six connections to a host, so a tab that is not seen gives up its own.
    function follow() {
      stop?.abort();
      if (!document.hidden) listen((stop = new AbortController()));
    }
    follow();
    document.addEventListener("visibilitychange", follow);
    return () => (document.removeEventListener("visibilitychange", follow), stop?.abort(), clearTimeout(timer));
  }, [id, seq === undefined]);
}

// Wraps what a button does, so that the page can show that it is under way, or why it failed.
// A second click can come before the button is drawn as disabled, and does nothing.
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
