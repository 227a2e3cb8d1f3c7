// The files that have been chosen for a pipeline's form: its own, and those beside it.
import { useEffect, useRef, useState } from "../vendor/libraries.js";
import { asChanged, choose, choosePipeline, hasChanged } from "./files.js";

const WATCH_MS = 1500;

/**
 * @typedef {import("./files.js").Chosen} Chosen
 * @typedef {object} Choice
 * @property {Chosen | null} pipeline The file that the source was read from, until the source is edited.
 * @property {Chosen[]} beside
 * @property {number} reading How many choices of files are still being read.
 */

const lost = (name) => ({
  name,
  fault: `The file ${name} was not kept when you left the page. Choose it again, or remove it.`,
});

/** @param {import("./memory.js").Memory} memory */
export function useChosenFiles(memory) {
  const [choice, setChoice] = useState(
    /** @type {Choice} */ ({ pipeline: null, beside: (memory.typed.files ?? []).map(lost), reading: 0 }),
  );
  /** @param {(last: Choice) => Partial<Choice>} how */
  const change = (how) => setChoice((last) => ({ ...last, ...how(last) }));
  useEffect(() => {
    if (choice.beside.length > 0 || memory.typed.files) memory.set({ files: choice.beside.map((each) => each.name) });
  }, [choice.beside]);

  // Reads are queued, so files apply in the order they were chosen, however long each takes.
  const queue = useRef(Promise.resolve());
  function read(work) {
    change((last) => ({ reading: last.reading + 1 }));
    queue.current = queue.current.then(work).then(() => change((last) => ({ reading: last.reading - 1 })));
  }

  /** Marks each file that has changed on disk since it was read. Returns whether any has. */
  async function noticeChanges() {
    const stale = new Set();
    for (const each of [choice.pipeline, ...choice.beside]) if (each?.file && (await hasChanged(each))) stale.add(each);
    const marked = (each) => (stale.has(each) ? asChanged(each) : each);
    if (stale.size) change((last) => ({ pipeline: marked(last.pipeline), beside: last.beside.map(marked) }));
    return stale.size > 0;
  }
  useEffect(() => {
    let isLooking = false;
    async function look() {
      if (document.hidden || isLooking) return;
      isLooking = true;
      await noticeChanges();
      isLooking = false;
    }
    const timer = setInterval(look, WATCH_MS);
    return () => clearInterval(timer);
  }, [choice.pipeline, choice.beside]);

  return {
    ...choice,
    noticeChanges,
    setSource(source) {
      memory.set({ source });
      change(() => ({ pipeline: null }));
    },
    setPipeline: (file) =>
      read(async () => {
        const pipeline = await choosePipeline(file);
        // What was typed outlives a correction of the file, but is not meant for another pipeline.
        const edits = [undefined, file.name].includes(memory.typed.file) ? memory.typed.edits : [];
        if (!pipeline.fault) memory.set({ source: pipeline.text, file: file.name, edits });
        change(() => ({ pipeline }));
      }),
    addBeside: (files) =>
      read(async () => {
        const added = await Promise.all(files.map(choose));
        change((last) => ({
          beside: [...new Map([...last.beside, ...added].map((each) => [each.name, each])).values()],
        }));
      }),
    removeBeside: (name) => change((last) => ({ beside: last.beside.filter((each) => each.name !== name) })),
  };
}
