// What has been typed into a form. It is kept in the tab's storage until it is sent, so that it
// outlives a reload and the Back button.
import { session, shownProject } from "../core/session.js";
import { useMemo, useState } from "../vendor/libraries.js";

const PREFIX = "form ";

/**
 * @typedef {object} Typed
 * @property {[string, string][]} edits The text of each field that has been edited, by its name.
 * @property {Record<string, string>} settings The text of the form's own inputs.
 * @property {string} [source] The pipeline's text, unless it is still that of the run to retry.
 * @property {string} [file] The name of the file that the source was last read from.
 * @property {string[]} [files] The names of the files that were chosen. They cannot be kept.
 * @property {string} [key] The Idempotency-Key of a request that got no answer.
 */

/** @typedef {ReturnType<typeof useMemory>} Memory */

export function forgetAllForms() {
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
}

/** `name` must differ for forms whose fields mean something else, such as those of another run. */
export function useMemory(name) {
  const key = PREFIX + JSON.stringify([session.caller.name, shownProject(), name]);
  const [, redraw] = useState({});
  return useMemo(() => {
    /** @type {Typed} */
    const typed = JSON.parse(sessionStorage.getItem(key) ?? "null") ?? { edits: [], settings: {} };
    const forget = () => sessionStorage.removeItem(key);
    /** @param {Partial<Typed>} changes */
    function set(changes) {
      Object.assign(typed, changes);
      try {
        sessionStorage.setItem(key, JSON.stringify(typed));
      } catch {
        forget(); // It is too large. An older draft must not come back in its place.
      }
      redraw({});
    }
    return {
      typed,
      set,
      forget,
      /** With no `text`, the field is as if it had never been edited. */
      edit: (field, text) =>
        set({
          edits: [
            ...typed.edits.filter(([other]) => other !== field),
            ...(text === undefined ? [] : [/** @type {[string, string]} */ ([field, text])]),
          ],
        }),
      /** The trimmed text of one of the form's own inputs, or null if it is empty. */
      given: (setting) => typed.settings[setting]?.trim() || null,
      /** The props that tie an input to a setting. */
      bind: (setting) => ({
        id: setting,
        value: typed.settings[setting] ?? "",
        onInput: (event) => set({ settings: { ...typed.settings, [setting]: event.target.value } }),
      }),
      pending: {
        get key() {
          return typed.key;
        },
        set key(value) {
          set({ key: value });
        },
      },
    };
  }, [key]);
}
