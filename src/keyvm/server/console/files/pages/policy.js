// The policy, which answers agents' requests for a person.
import { account } from "../api.js";
import { fill, h, when, words } from "../dom.js";
import { ask, dangerous, field } from "../forms.js";
import { badge, button, facts, faint, heading, section } from "../parts.js";
import { listing, table } from "../tables.js";
import { KINDS, projectName, usd } from "./approvals.js";

const MODES = { ask: "Ask every time", routine: "Routine work", trusted: "Project work", autonomous: "Everything" };
const ALLOWED = {
  ask: "Agents ask for everything that no rule below allows.",
  routine: "Tests, builds, reads and installs need no leave.",
  trusted: "Agents ask only to deploy, publish, push to main, change infrastructure, use a credential or pay.",
  autonomous: "Agents deploy, sign in, create accounts and open hosts unasked, and pay within the budget.",
};
const MATCHES = { exact: "Exactly this", prefix: "Whatever begins with this, or all if it is empty" };

// A looser policy also answers requests that are waiting. The server refuses until the person has seen each of them.
async function saveOnPurpose(context, method, path, body, reload, seen = []) {
  try {
    await account.send(method, path, { ...body, may_approve: seen.map((one) => one.id) });
    await reload();
  } catch (error) {
    if (error.reason !== "would_approve") throw error;
    const { requests } = error.details;
    const columns = {
      Request: (one) => one.ask,
      Project: (one) => projectName(context, one.project_id),
      Amount: (one) => usd(one.amount_usd),
    };
    const content = [faint("Nothing is saved yet. The change approves these at once:"), table(columns, requests)];
    // After the first dialog has closed.
    setTimeout(() =>
      ask("Approve what is waiting?", content, "Save and approve", () =>
        saveOnPurpose(context, method, path, body, reload, requests),
      ),
    );
  }
}

function modes(context, policy, change) {
  const projects = context.projects.filter((one) => one.organization.id === context.organization.id);
  const own = { "": `Default: ${MODES[policy.default]}`, ...MODES };
  const modeOf = (project) => (project ? (policy.projects[project.id] ?? "") : policy.default);
  function edit(project) {
    const choice = field("Mode", "mode", { options: project ? own : MODES, value: modeOf(project) });
    const about = h("p.faint");
    const explain = () => fill(about, ALLOWED[choice.querySelector("select").value || policy.default]);
    choice.addEventListener("change", explain);
    ask(project ? `The mode of ${project.name}` : "The default mode", [choice, explain()], "Save", ({ mode }) =>
      change(project ? { projects: { [project.id]: mode || null } } : { default: mode }),
    );
  }
  const columns = {
    Project: (one) => one?.name ?? h("strong", {}, "Unless set below"),
    Mode: (one) => [own[modeOf(one)], h("p.wrap.faint", {}, ALLOWED[modeOf(one) || policy.default])],
    Actions: (one) => context.manages && button("Change", () => edit(one)),
  };
  return [section("Modes"), table(columns, [null, ...projects])];
}

function budget({ manages }, policy, change) {
  const limit = policy.spend_limit_usd;
  const amount = () =>
    field("US dollars in a calendar month", "usd", {
      fills: "spend_limit_usd",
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
    return saveOnPurpose(context, "POST", "/approval-rules", body, reload);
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
  const where = { organization_id: context.organization.id };
  const activity = await listing({
    load: (page) => account.get("/approval-policy/activity", { ...page, ...where }),
    columns: {
      What: (one) => one.summary,
      Amount: (one) => usd(one.amount_usd),
      // The policy refuses nothing for good. What it does not allow goes to a person.
      Outcome: (one) => badge(one.outcome === "refused" ? "asked_a_person" : one.outcome),
      Project: (one) => projectName(context, one.project_id),
      Who: (one) => one.actor,
      When: (one) => when(one.created_at),
    },
    empty: () => faint("Agents have done nothing on their own."),
    live: context.signal,
  });
  function reload() {
    dispatchEvent(new Event("answered"));
    return Promise.all([settings.reload(), activity.restart()]);
  }
  const change = (body) => saveOnPurpose(context, "PUT", "/approval-policy", { ...body, ...where }, reload);
  const settings = await listing({
    load: async () => ({ data: [await account.get("/approval-policy", where)] }),
    draw: ([now]) => [modes(context, now, change), budget(context, now, change), rules(context, now, reload)],
    live: context.signal,
  });
  return [heading("Policy", "What agents may do without asking."), settings, section("Activity"), activity];
}
