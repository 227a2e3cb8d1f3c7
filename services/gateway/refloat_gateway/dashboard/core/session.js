// Who is signed in, which project this tab shows, and the theme.

/** Has the whole app drawn again. */
export const announce = () => dispatchEvent(new Event("session"));

export const session = {
  /** The gateway's answer to /me. The app sets it before it draws any page. */
  caller: /** @type {Api["Whoami"]} */ ({}),

  // The token is in local storage. A cookie would also go to every other server on 127.0.0.1.
  get token() {
    return localStorage.getItem("token");
  },
  set token(value) {
    if (value) localStorage.setItem("token", value);
    else localStorage.removeItem("token");
    announce();
  },

  // The project is in the address, before the #. So every link keeps it, and tabs can differ.
  get project() {
    return new URLSearchParams(location.search).get("project");
  },
  set project(name) {
    const query = name ? `?${new URLSearchParams({ project: name })}` : "";
    history.replaceState(history.state, "", `${location.pathname}${query}${location.hash}`);
    if (name) localStorage.setItem("project", name);
    announce();
  },

  get theme() {
    return localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  },
  set theme(name) {
    localStorage.setItem("theme", name);
    announce();
  },
};

/**
 * Somebody with several projects begins in the one that they last chose. Even an only project goes
 * into the address, unless it is the default one, so that the address works for a colleague too.
 * @param {Api["Whoami"]} caller
 */
export function settleProject({ projects, project }) {
  const names = Object.keys(projects);
  const last = localStorage.getItem("project") ?? "";
  if (!session.project && names.some((name) => name !== "default"))
    session.project = names.includes(last) ? last : (project ?? names[0]);
}

export const shownProject = () => session.project ?? session.caller.project;

/** This only spares people buttons that would be refused. The gateway makes the real check. */
export const hasRole = (role) => Boolean(session.caller.projects[shownProject() ?? ""]?.includes(role));

/** Whether there is anything to tell apart. On a laptop there is one project, and one token. */
export const isTeam = () => !session.caller.is_trusted || Object.keys(session.caller.projects).length > 1;
