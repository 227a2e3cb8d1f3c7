// The HTTP API, and hooks that keep a page up to date with it.
import { useEffect, useRef, useState } from "./vendor/libraries.js";

const REFRESH_MS = 300;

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
    throw new Error("The gateway does not answer.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) session.token = null;
  const refusal = await reply.json().catch(() => ({}));
  const error = new Error(refusal.error?.message ?? `The gateway answered ${reply.status}.`);
  throw Object.assign(error, { problems: refusal.problems ?? [] });
}

// The parameters that these problems say are without a value, each as an empty field.
export const required = (problems = []) =>
  Object.fromEntries(problems.filter((each) => each.message === "this parameter is required").map((each) => [each.path.slice("params.".length), ""]));

export async function call(path, options) {
  const reply = await request(path, options);
  if (reply.status === 204) return;
  return reply.headers.get("Content-Type")?.includes("json") ? reply.json() : reply.text();
}

// A link cannot carry the token, so it gets a ticket for its one address.
export async function download(path) {
  const ticket = await call(address("tickets", { target: `/api/v1/${path}` }), { method: "POST" });
  Object.assign(document.createElement("a"), { href: `api/v1/${path}&ticket=${ticket}`, download: "" }).click();
}

// What is at `path`, read again when `tick` changes. One request is under way at a time.
export function useData(path, tick = 0) {
  const [result, setResult] = useState({});
  const reader = useRef();
  useEffect(() => {
    let gone = false, busy = false, stale = false;
    reader.current = async () => {
      stale = true;
      if (busy || !path) return;
      for (busy = true; stale && !gone; ) {
        stale = false;
        const outcome = await call(path).then((data) => ({ data }), (error) => ({ error }));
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
export function useAction() {
  const [state, setState] = useState({});
  const act = (work) => async (event) => {
    event?.preventDefault();
    setState({ busy: true });
    setState(await work().then(() => ({}), (error) => ({ error })));
  };
  return [act, state];
}
