// The frame, and which page an address shows: /console/PROJECT/PAGE/…, or one of the entrances.
import { account, Api, session } from "./api.js";
import { fill, h, icon } from "./dom.js";
import { followEvents } from "./live.js";
import * as admin from "./pages/admin.js";
import { needsYou, waitingCount } from "./pages/approvals.js";
import { audit } from "./pages/audit.js";
import { ENTRANCES, nowhere, projectsOf, signOut } from "./pages/entrances.js";
import { keys } from "./pages/keys.js";
import { agentAccounts, logins } from "./pages/logins.js";
import { members } from "./pages/members.js";
import { organizationPage } from "./pages/organization.js";
import { accountPage, newProject } from "./pages/person.js";
import { policy } from "./pages/policy.js";
import { secrets, volumes } from "./pages/resources.js";
import { setup } from "./pages/setup.js";
import { templates } from "./pages/templates.js";
import { usage } from "./pages/usage.js";
import { workspaces } from "./pages/workspaces.js";
import { brand, button, door, empty, faint, problem } from "./parts.js";
import { go, signInFirst } from "./routing.js";

const works = ({ organization }) => organization.role !== "billing";
const manages = (context) => context.manages;
const operates = ({ me }) => me.user.is_operator;
const SECTIONS = {
  Project: {
    setup: ["Setup", setup, works],
    workspaces: ["Workspaces", workspaces, works],
    templates: ["Templates", templates, works],
    volumes: ["Volumes", volumes, works],
    secrets: ["Secrets", secrets, works],
    keys: ["API keys", keys, works],
  },
  Agents: {
    "needs-you": ["Needs you", needsYou, works],
    policy: ["Policy", policy, works],
    logins: ["Logins", logins, works],
    "agent-accounts": ["Agent accounts", agentAccounts, works],
  },
  Organization: {
    usage: ["Usage", usage],
    members: ["Members", members],
    audit: ["Audit log", audit, manages],
    settings: ["Settings", organizationPage, manages],
  },
  Operator: {
    organizations: ["Organizations", admin.organizations, operates],
    inbox: ["Inbox", admin.inbox, operates],
  },
};
const PAGES = Object.assign({ __proto__: null, account: ["Account", accountPage] }, ...Object.values(SECTIONS));
const root = document.getElementById("app");
let leaving = new AbortController();

function projectChoice(context, pageName) {
  const option = (project) =>
    h(
      "option",
      { value: project.id, selected: project === context.project },
      `${project.organization.name} / ${project.name}`,
    );
  function onchange({ target }) {
    if (target.value) return go(`/console/${target.value}/${pageName}`);
    target.value = context.project.id;
    newProject(context);
  }
  return h(
    "select",
    { "aria-label": "Project", onchange },
    context.projects.map(option),
    context.manages && h("option", { value: "" }, "New project…"),
  );
}

function side(context, pageName) {
  const link = (name, label) =>
    h(
      "a",
      { href: `${context.base}/${name}`, "aria-current": name === pageName && "page" },
      icon(name),
      h("span", {}, label),
      name === "needs-you" && waitingCount(context),
    );
  const groups = Object.entries(SECTIONS).map(([title, pages]) => {
    const shown = Object.entries(pages).filter(([, [, , isFor]]) => isFor?.(context) ?? true);
    return shown.length > 0 && [h("p", {}, title), shown.map(([name, [label]]) => link(name, label))];
  });
  const menu = h(
    "button.menu",
    { "aria-expanded": "false", onclick: () => (menu.ariaExpanded = menu.ariaExpanded !== "true") },
    "Menu",
  );
  return h(
    "aside.side",
    {},
    h(".row.spread", {}, brand(), menu),
    projectChoice(context, pageName),
    h("nav", { "aria-label": "Pages" }, groups, link("account", context.me.user.email)),
  );
}

async function firstPage(context) {
  if (!works(context)) return "usage";
  const found = await context.api.get("/workspaces", { limit: 1, lifetime: "any" }).catch(() => null);
  return found?.data.length ? "workspaces" : "setup";
}

async function inProject([projectId, pageName, ...rest], signal) {
  const me = await account.get("/me");
  const projects = await projectsOf(me);
  if (signal.aborted) return;
  if (!projects.length) return fill(root, await nowhere(me));
  const project = projects.find(({ id }) => id === (projectId || localStorage.getItem("keyvm.project"))) ?? projects[0];
  const { organization } = project;
  const context = {
    me,
    project,
    projects,
    organization,
    rest,
    signal,
    api: new Api(project.id),
    base: `/console/${project.id}`,
    organizationPath: `/organizations/${organization.id}`,
    manages: ["owner", "admin"].includes(organization.role),
  };
  const isKnown = !projectId || projectId === project.id;
  if (isKnown && !pageName) return go(`${context.base}/${await firstPage(context)}`, { replace: true });
  localStorage.setItem("keyvm.project", project.id);
  const [title, page] = (isKnown && PAGES[pageName]) || ["Not found", notFound];
  document.title = `${title} · keyvm`;
  if (works(context)) followEvents(context.api, signal);

  const main = h("main.stack", { tabindex: -1 }, faint("Loading…"));
  const skip = h("button.skip", { onclick: () => main.focus() }, "Skip to the page");
  const frame = h(".frame", {}, skip, side(context, pageName), main);
  // A quick page replaces the last one in one step.
  const slow = setTimeout(() => signal.aborted || fill(root, frame), 200);
  fill(
    main,
    await page(context).catch((error) => [h("h1", {}, title), problem(error), h("", {}, button("Try again", render))]),
  );
  clearTimeout(slow);
  if (signal.aborted) return;
  if (!frame.isConnected) fill(root, frame);
  (main.querySelector("[aria-current]") ?? main).focus({ preventScroll: true });
}

const notFound = async ({ base }) =>
  empty(
    "workspaces",
    "There is no such page",
    "The address is wrong, or it is in a project that you are not in.",
    h("a", { href: `${base}/` }, "Go to your project"),
  );

async function render() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  const parts = location.pathname.split("/").slice(2);
  try {
    if (Object.hasOwn(ENTRANCES, parts[0])) {
      document.title = "keyvm";
      const content = await ENTRANCES[parts[0]](new URLSearchParams(location.hash.slice(1)).get("token") ?? "missing");
      if (!signal.aborted) fill(root, content).querySelector("input:not([readonly])")?.focus();
    } else if (session.token) await inProject(parts, signal);
    else signInFirst();
  } catch (error) {
    const ways = [h("a", { href: "/console/" }, "Go to the console"), session.token && button("Sign out", signOut)];
    if (!signal.aborted) fill(root, door("That did not work", problem(error), ways));
  }
}

addEventListener("signedout", () => {
  if (!session.token) return;
  session.token = null;
  // A page that needs a session leads to the sign-in, and an invitation needs none.
  render();
});
addEventListener("sessionchange", () => {
  leaving.abort();
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
  fill(root);
  fill(document.getElementById("toasts"));
});
addEventListener("popstate", render);
document.documentElement.dataset.theme = localStorage.getItem("keyvm.theme") ?? "system";
render();
