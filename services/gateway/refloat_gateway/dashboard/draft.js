// The state of a form: what the user has typed, and which files they have chosen. Each change makes
// a new draft object, so === tells whether a result that was computed from a draft is still
// current.
import { asChanged, choose, choosePipeline, hasChanged } from "./files.js";
import { useEffect, useRef, useState } from "./vendor/libraries.js";

const WATCH_MS = 1500;

// source    the pipeline's text, or undefined while it is still that of the run being retried
// pipeline  the file that the source was read from, until the source is edited
// beside    the other files that the user has chosen
// edits     the text of each parameter that the user has edited
// reading   how many choices of files are still being read
const EMPTY = { source: undefined, pipeline: null, beside: [], edits: new Map(), reading: 0 };

export function useDraft() {
  const [draft, setDraft] = useState(EMPTY);
  const change = (how) => setDraft((last) => ({ ...last, ...how(last) }));

  // Reads are queued, so files apply in the order they were chosen, however long each takes.
  const queue = useRef(Promise.resolve());
  function read(work, take) {
    change((last) => ({ reading: last.reading + 1 }));
    queue.current = queue.current.then(work).then((result) => change((last) => ({ ...take(result, last), reading: last.reading - 1 })));
  }

  // Marks each chosen file that has changed on disk since it was read. Returns whether any has.
  async function noticeChanges() {
    const stale = new Set();
    for (const each of [draft.pipeline, ...draft.beside]) if (each?.file && (await hasChanged(each))) stale.add(each);
    const marked = (each) => (stale.has(each) ? asChanged(each) : each);
    if (stale.size) change((last) => ({ pipeline: marked(last.pipeline), beside: last.beside.map(marked) }));
    return stale.size > 0;
  }
  useEffect(() => {
    const timer = setInterval(() => document.hidden || noticeChanges(), WATCH_MS);
    return () => clearInterval(timer);
  }, [draft.pipeline, draft.beside]);

  return [draft, {
    noticeChanges,
    setSource: (source) => change(() => ({ source, pipeline: null })),
    setPipeline: (file) => read(() => choosePipeline(file), (pipeline) => (pipeline.fault ? { pipeline } : { pipeline, source: pipeline.text, edits: new Map() })),
    addBeside: (files) => read(() => Promise.all(files.map(choose)), (added, last) => ({
      beside: [...new Map([...last.beside, ...added].map((each) => [each.name, each])).values()],
    })),
    removeBeside: (name) => change((last) => ({ beside: last.beside.filter((each) => each.name !== name) })),
    type: (name, text) => change((last) => {
      const edits = new Map(last.edits);
      text === undefined ? edits.delete(name) : edits.set(name, text);
      return { edits };
    }),
  }];
}
