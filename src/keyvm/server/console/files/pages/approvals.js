// What agents ask of a person.
import { account } from "../api.js";
import { dollars, fill, h, when, words } from "../dom.js";
import { ask, field } from "../forms.js";
import { every } from "../live.js";
import { button, empty, faint, heading, notice } from "../parts.js";
import { listing } from "../tables.js";
import { credentialFields, credentialOf } from "./logins.js";

const COUNT_MILLISECONDS = 5000;
export const KINDS = {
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
export const usd = (amount) => (amount == null ? "–" : dollars(Math.round(amount * 100)));
const waiting = ({ organization }) => account.get("/needs-you", { organization_id: organization.id });
export const projectName = ({ projects }, id) => (id ? projects.find((one) => one.id === id)?.name : "All projects");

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
function answers(item, context, reload) {
  const [decisions, rule] = [item.permission?.decisions ?? ["create_account", "deny"], item.permission?.rule];
  const asked = () => notice("cool", item.ask, item.amount_usd && h("strong", {}, ` ${usd(item.amount_usd)}`));
  const note = () => field("A note for the agent", "text", { maxlength: 500, placeholder: "Optional" });
  function choice(label, fields, bodyOf, kind) {
    async function send(values) {
      await account.send("POST", `/needs-you/${item.id}/answer`, {
        text: values.text || null,
        ...bodyOf(values),
      });
      dispatchEvent(new Event("answered"));
      await reload();
    }
    return button(label, () => ask(`${label}?`, [asked(), fields()], label, send, kind === "danger" ? kind : ""), kind);
  }
  const always = () => [
    faint(`From now on agents may do this unasked. ${KINDS[rule.tool] ?? words(rule.tool)}: ${rule.description}`),
    field("Where", "scope", {
      options: { project: `In the project ${projectName(context, item.project_id)}`, everywhere: "In every project" },
    }),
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
    allow_always: () =>
      context.manages && choice("Always allow", always, ({ scope }) => ({ decision: "allow_always", scope })),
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
        answers(item, context, () => rows.reload()),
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
