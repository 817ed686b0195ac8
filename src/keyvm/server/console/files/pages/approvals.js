// What agents ask of a person, and the policy that answers for one.
import { account } from "../api.js";
import { dollars, every, fill, h, when, words } from "../dom.js";
import { ask, dangerous, field } from "../forms.js";
import { badge, button, empty, facts, faint, heading, notice, problem, section, select, toast } from "../parts.js";
import { listing, redraw, table } from "../tables.js";
import { credentialFields, credentialOf } from "./logins.js";

const COUNT_MILLISECONDS = 5000;
const MODES = { ask: "Ask every time", routine: "Routine work", trusted: "Project work", autonomous: "Everything" };
const ALLOWED = {
  ask: "Agents ask for everything.",
  routine: "Tests, builds, reads and installs need no leave.",
  trusted: "Agents ask only to deploy, publish, push to main, change infrastructure, use a credential or pay.",
  autonomous: "Agents deploy, sign in, create accounts and open hosts unasked, and pay within the budget.",
};
const KINDS = {
  routine: "Routine work",
  project_work: "Project work",
  deploy: "Deploy",
  publish: "Publish",
  push_main: "Push to main",
  infrastructure: "Infrastructure",
  credential: "Use a credential",
  egress: "Open a host",
  sign_in: "Sign in",
  create_account: "Create an account",
};
const MATCHES = { exact: "Exactly this", prefix: "Whatever begins with this, or all if it is empty" };
const usd = (amount) => (amount == null ? "–" : dollars(Math.round(amount * 100)));
const waiting = ({ organization }) => account.get("/needs-you", { organization_id: organization.id });
const projectName = ({ projects }, id) => (id ? projects.find((one) => one.id === id)?.name : "All projects");

// For the menu.
export function waitingCount(context) {
  const count = h("span.count", { hidden: true });
  async function refresh() {
    const page = await waiting(context).catch(() => null);
    if (page) fill(count, String(page.data.length)).hidden = !page.data.length;
  }
  refresh();
  every(COUNT_MILLISECONDS, context.signal, refresh);
  addEventListener("answered", refresh, { signal: context.signal });
  return count;
}

// Each goes through a dialog that repeats the request, since the list can move under the pointer.
function answers(item, manages, reload) {
  const [decisions, rule] = [item.permission?.decisions ?? ["create_account", "deny"], item.permission?.rule];
  const asked = () => notice("cool", item.ask, item.amount_usd && h("strong", {}, ` ${usd(item.amount_usd)}`));
  const note = () => field("A note for the agent", "text", { maxlength: 500, placeholder: "Optional" });
  function choice(label, fields, bodyOf, kind) {
    async function send(values) {
      await account.send("POST", `/needs-you/${item.id}/answer`, {
        text: values.text?.trim() || null,
        ...bodyOf(values),
      });
      dispatchEvent(new Event("answered"));
      await reload();
    }
    return button(label, () => ask(`${label}?`, [asked(), fields()], label, send, kind === "danger" ? kind : ""), kind);
  }
  const always = () => [
    faint(`From now on agents may do this unasked. ${KINDS[rule.tool] ?? words(rule.tool)}: ${rule.description}`),
    field("Where", "scope", { options: { project: "In this project", everywhere: "In every project" } }),
  ];
  const offers = {
    allow_once: () => choice("Allow", note, () => ({ decision: "allow_once" }), "primary"),
    create_account: () =>
      choice(
        "Let it create an account",
        note,
        () => ({ decision: "create_account" }),
        item.credential ? "" : "primary",
      ),
    allow_always: () => manages && choice("Always allow", always, ({ scope }) => ({ decision: "allow_always", scope })),
    deny: () => choice("Deny", note, () => ({ decision: "deny" }), "danger"),
  };
  const fields = () => credentialFields(item.credential.username);
  return [
    item.credential && choice("Save a login", fields, (values) => ({ credential: credentialOf(values) }), "primary"),
    decisions.map((decision) => offers[decision]()),
  ];
}

export async function needsYou(context) {
  const request = (item) =>
    h(
      "article.card.stack.request",
      {},
      h(
        ".row.spread",
        {},
        h("span.chip", {}, item.permission ? (KINDS[item.permission.tool] ?? words(item.permission.tool)) : "No login"),
        item.amount_usd && h("h2", {}, usd(item.amount_usd)),
      ),
      h("h2", {}, item.ask),
      faint(
        [projectName(context, item.project_id), item.workspace_key, `asked with “${item.requested_by}”`, ""]
          .filter((part) => part != null)
          .join(" · "),
        when(item.since),
      ),
      h(
        ".row",
        {},
        answers(item, context.manages, () => rows.reload()),
      ),
    );
  const rows = await listing({
    load: () => waiting(context),
    draw: (items) => items.map(request),
    empty: () =>
      empty(
        "needs-you",
        "Nothing needs you",
        "When an agent asks for more than the policy allows, its request waits here.",
        h("a", { href: `${context.base}/policy` }, "See the policy"),
      ),
    live: context.signal,
  });
  return [heading("Needs you", "What agents ask, in their own words, oldest first."), rows];
}

function modes(context, policy, change) {
  const choose = (label, options, mode, changeOf) =>
    context.manages
      ? select(label, options, mode, (value) => change(changeOf(value)).catch((error) => toast(problem(error))))
      : options[mode];
  const projects = context.projects.filter((one) => one.organization.id === context.organization.id);
  const own = { "": `Default: ${MODES[policy.default]}`, ...MODES };
  const ofProject = ({ id, name }) =>
    choose(`Mode of ${name}`, own, policy.projects[id] ?? "", (mode) => ({ projects: { [id]: mode || null } }));
  const columns = {
    Project: (one) => one?.name ?? h("strong", {}, "Unless set below"),
    Mode: (one) => [
      one ? ofProject(one) : choose("Default mode", MODES, policy.default, (mode) => ({ default: mode })),
      h("p.wrap.faint", {}, ALLOWED[policy.projects[one?.id] ?? policy.default]),
    ],
  };
  return [section("Modes"), table(columns, [null, ...projects])];
}

function budget({ manages }, policy, change) {
  const limit = policy.spend_limit_usd;
  const amount = () =>
    field("US dollars in a calendar month", "usd", {
      type: "number",
      min: 0,
      step: 0.01,
      value: limit,
      about: "For all projects in the mode Everything together. Leave it empty, and every payment is asked for.",
    });
  const save = (values) => change({ spend_limit_usd: values.usd === "" ? null : Number(values.usd) });
  return [
    section("Budget", manages && button("Set the budget", () => ask("Set the budget", amount(), "Save", save))),
    facts({ "For a month": limit == null ? "None" : usd(limit), "Spent without asking": usd(policy.spent_usd) }),
  ];
}

function rules(context, policy, reload) {
  const fields = () => [
    field("Kind", "tool", { options: KINDS, value: "deploy" }),
    field("Allows", "pattern", {
      maxlength: 500,
      about: "A request's summary, or one host or site. A site covers every login that is saved for it.",
    }),
    field("Matches", "match", { options: MATCHES }),
    field("Where", "project_id", { options: { [context.project.id]: context.project.name, "": "All projects" } }),
  ];
  function add({ tool, pattern, match, project_id }) {
    const body = { tool, pattern, match, project_id: project_id || null, organization_id: context.organization.id };
    return account.send("POST", "/approval-rules", body).then(reload);
  }
  const columns = {
    Allows: (one) => one.description,
    Kind: (one) => KINDS[one.tool] ?? words(one.tool),
    Where: (one) => projectName(context, one.project_id),
    Actions: (one) =>
      context.manages &&
      dangerous("Remove", "this rule", "Agents will ask again.", () =>
        account.send("DELETE", `/approval-rules/${one.id}`).then(reload),
      ),
  };
  return [
    section("Always allowed", context.manages && button("Add a rule", () => ask("Add a rule", fields(), "Add", add))),
    policy.rules.length ? table(columns, policy.rules) : faint("There are no rules."),
  ];
}

export async function policy(context) {
  const [where, settings] = [{ organization_id: context.organization.id }, h(".stack")];
  const activity = await listing({
    load: (page) => account.get("/approval-policy/activity", { ...page, ...where }),
    columns: {
      What: (one) => one.summary,
      Amount: (one) => usd(one.amount_usd),
      Outcome: (one) => badge(one.outcome),
      Project: (one) => projectName(context, one.project_id),
      Who: (one) => one.actor,
      When: (one) => when(one.created_at),
    },
    empty: () => faint("Agents have done nothing on their own."),
    live: context.signal,
  });
  async function draw() {
    const now = await account.get("/approval-policy", where);
    redraw(settings, modes(context, now, change), budget(context, now, change), rules(context, now, reload));
  }
  function reload() {
    dispatchEvent(new Event("answered"));
    return Promise.all([draw(), activity.restart()]);
  }
  // Also after a refusal, so that a menu never shows a mode that does not hold.
  const change = (body) => account.send("PUT", "/approval-policy", { ...body, ...where }).finally(reload);
  await draw();
  return [heading("Policy", "What agents may do without asking."), settings, section("Activity"), activity];
}
