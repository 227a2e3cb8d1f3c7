// The Preact hooks that keep a page up to date with the gateway, and that run a button's work.
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "../vendor/libraries.js";
import { call, isUnanswered, onlyOnce, request } from "./api.js";
import { runPath } from "./paths.js";

const REFRESH_MS = 300;
const AGAIN_MS = 3000;

const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

/**
 * Calls `load` when `key` changes, and again whenever `tick` does. Only one call is in flight at a
 * time: ticks that come during it cause one more afterwards. A call that gets no answer is repeated,
 * so its error goes when its cause does. With no `key`, nothing is loaded.
 * @template T
 * @param {string | false | null | undefined} key
 * @param {(signal: AbortSignal) => Promise<T>} load
 * @returns {{ data?: T, error?: Trouble, earlier?: T }} `earlier` is the last data, even if it was for another key.
 */
export function useLoaded(key, load, tick = /** @type {unknown} */ (0)) {
  const [result, setResult] = useState(/** @type {{ key?: unknown, data?: T, error?: Trouble }} */ ({}));
  const refresh = useRef(() => {});
  useEffect(() => {
    const stop = new AbortController();
    let isBusy = false;
    let isStale = false;
    refresh.current = async () => {
      isStale = true;
      if (isBusy || !key) return;
      isBusy = true;
      while (isStale && !stop.signal.aborted) {
        isStale = false;
        try {
          const data = await load(stop.signal);
          if (!stop.signal.aborted) setResult({ key, data });
        } catch (error) {
          if (stop.signal.aborted) return;
          // What was shown stays through an outage, but not once the gateway says that it is gone.
          const stays = isUnanswered(error);
          setResult((last) => ({ key, error, data: stays && last.key === key ? last.data : undefined }));
          if (stays) isStale = await pause(AGAIN_MS).then(() => true);
        }
      }
      isBusy = false;
    };
    return () => stop.abort();
  }, [key]);
  useEffect(() => void refresh.current(), [key, tick]);
  return result.key === key
    ? { data: result.data, error: result.error, earlier: result.data }
    : { earlier: result.data };
}

/**
 * Fetches `path`, and again whenever `tick` changes.
 * @template T
 * @param {Path<T> | false | null | undefined} path
 * @param {unknown} tick
 * @param {{ exact?: (source: string) => boolean }} options
 */
export function useData(path, tick = 0, { exact } = {}) {
  const load = (signal) =>
    call(/** @type {Path<T>} */ (path), { exact, signal: AbortSignal.any([signal, AbortSignal.timeout(60_000)]) });
  return useLoaded(path, load, tick);
}

/** A counter that goes up at this interval while the tab is visible. With 0 it stands still. */
export function useClock(milliseconds) {
  const [tick, setTick] = useState(0);
  useEffect(() => {
    if (!milliseconds) return;
    const timer = setInterval(() => document.hidden || setTick((n) => n + 1), milliseconds);
    return () => clearInterval(timer);
  }, [milliseconds]);
  return tick;
}

/**
 * Calls `changed` when the run has events after `seq`, a few times a second at most. The events are
 * not parsed. They only tell the page to fetch its data again.
 */
export function useEvents(id, seq, changed) {
  const seen = useRef(seq);
  seen.current = seq;
  useEffect(() => {
    if (seq === undefined) return;
    let stop, timer;
    function refreshSoon() {
      timer ??= setTimeout(() => {
        timer = undefined;
        changed();
      }, REFRESH_MS);
    }
    async function listen({ signal }) {
      while (!signal.aborted) {
        try {
          const reply = await request(runPath(id, "/events", { after: seen.current, stay: true }), { signal });
          const reader = /** @type {ReadableStream} */ (reply.body).getReader();
          // A keep-alive has three bytes, so anything longer holds an event.
          for (let piece; !(piece = await reader.read()).done;) if (piece.value.length > 3) refreshSoon();
        } catch {
          // The refresh below makes the page fetch its data, and that request shows the error.
        }
        if (!signal.aborted) refreshSoon();
        await pause(2000);
      }
    }
    // A browser opens only six connections to a host, so a hidden tab closes its event stream.
    function follow() {
      stop?.abort();
      if (!document.hidden) listen((stop = new AbortController()));
    }
    follow();
    document.addEventListener("visibilitychange", follow);
    return () => {
      document.removeEventListener("visibilitychange", follow);
      stop?.abort();
      clearTimeout(timer);
    };
  }, [id, seq === undefined]);
}

/** `onlyOnce`, with a key that lasts until `subject`, such as the run, changes. */
export function useChange(subject = /** @type {unknown} */ (undefined)) {
  return useMemo(() => {
    const pending = /** @type {{ key?: string }} */ ({});
    return Object.assign(onlyOnce(pending), { isInDoubt: () => pending.key !== undefined });
  }, [subject]);
}

/**
 * `act(work)` makes a button's handler, whose progress and failure the page can show. A second click
 * can come before the button is drawn as disabled, and is ignored. A failure is forgotten when
 * `subject` changes.
 * @returns {[(work: () => Promise<unknown>) => (event?: Event) => Promise<void>, { busy?: boolean, error?: Trouble }]}
 */
export function useAction(subject = /** @type {unknown} */ (undefined)) {
  const [state, setState] = useState(/** @type {{ busy?: boolean, error?: Trouble, subject?: unknown }} */ ({}));
  const isUnderWay = useRef(false);
  const act = (work) => async (event) => {
    event?.preventDefault();
    if (isUnderWay.current) return;
    isUnderWay.current = true;
    setState({ busy: true });
    setState(
      await work().then(
        () => ({}),
        (error) => ({ error, subject }),
      ),
    );
    isUnderWay.current = false;
  };
  return [act, { busy: state.busy, error: state.subject === subject ? state.error : undefined }];
}

/** A ref for an element, and whether that has been near the screen. What it shows can load then. */
export function useSeen() {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const [isSeen, setSeen] = useState(false);
  useEffect(() => {
    const observer = new IntersectionObserver(
      (entries) => entries.some((each) => each.isIntersecting) && setSeen(true),
      { rootMargin: "600px" },
    );
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return /** @type {const} */ ([element, isSeen]);
}

/** When the component goes, the focus returns to what had it before, unless something else has it. */
export function useFocusReturn() {
  useLayoutEffect(() => {
    const opener = /** @type {HTMLElement | null} */ (document.activeElement);
    return () => setTimeout(() => document.activeElement === document.body && opener?.focus());
  }, []);
}
