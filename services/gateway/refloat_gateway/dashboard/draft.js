// What the user has typed and chosen. Each change makes a new draft object, so comparing two drafts
// with === tells whether anything that was worked out from one of them still holds.
import { asChanged, choose, choosePipeline, hasChanged } from "./files.js";
import { useEffect, useRef, useState } from "./vendor/libraries.js";

const WATCH_MS = 1500;

// `source` is undefined while it is the run's own. `pipeline` is the file that it was read from,
// until it is edited. `edits` has the text of each parameter that the user has edited.
const EMPTY = { source: undefined, pipeline: null, beside: [], edits: new Map(), reading: 0 };

export function useDraft() {
  const [draft, setDraft] = useState(EMPTY);
  const change = (how) => setDraft((last) => ({ ...last, ...how(last) }));

  // Files are taken in the order of choosing, however long each takes to read.
  const queue = useRef(Promise.resolve());
  function read(work, take) {
    change((last) => ({ reading: last.reading + 1 }));
    queue.current = queue.current.then(work).then((result) => change((last) => ({ ...take(result, last), reading: last.reading - 1 })));
  }

  // Marks each chosen file that is no longer what is on disk, and tells whether there was any.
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
