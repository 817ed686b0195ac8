// The operator's pages.
import { account } from "../api.js";
import { h, number, when } from "../dom.js";
import { ask, dangerous, field, show } from "../forms.js";
import { badge, button, chips, empty, faint, heading, snippet } from "../parts.js";
import { listing } from "../tables.js";
import { obstacle } from "./usage.js";

const stateOf = (one) => badge(one.deleted_at ? "deleted" : obstacle(one.usage) ? "blocked" : "active");

export async function organizations({ signal }) {
  const setPlan =
    ({ id }) =>
    ({ plan }) =>
      account.send("PATCH", `/admin/organizations/${id}/billing`, { plan: plan || null }).then(rows.reload);
  const planField = (one) =>
    field("Plan", "plan", {
      value: one.billing.plan,
      about: "A name from plans.toml. Leave it empty for the default.",
    });
  const rows = await listing({
    load: (page) => account.get("/admin/organizations", page),
    columns: {
      Name: (one) => one.name,
      Owners: (one) => chips(one.owners),
      Plan: (one) => one.usage.plan_key,
      State: (one) => h("span", { title: obstacle(one.usage) }, stateOf(one)),
      "CPU hours": (one) => number(one.usage.meters.cpu_hours),
      Created: (one) => when(one.created_at),
      Actions: (one) =>
        button("Set the plan", () => ask(`The plan of ${one.name}`, planField(one), "Save", setPlan(one))),
    },
    live: signal,
  });
  async function reset({ email }) {
    const { url } = await account.send("POST", "/admin/password-resets", { email });
    setTimeout(() =>
      show(
        "Pass this link on",
        faint(`With it, ${email} sets a new password. It works once, within a day.`),
        snippet(url),
      ),
    );
  }
  const resetting = button("Reset a password", () =>
    ask("Reset a password", field("Email", "email", { type: "email", required: true }), "Create the link", reset),
  );
  const leaving = () => [
    field("Email", "email", { type: "email", required: true }),
    faint("Their memberships, keys, connectors and saved logins end for good. Workspaces stay with their projects."),
  ];
  const remove = ({ email }) => account.send("DELETE", "/admin/people", undefined, { email }).then(rows.reload);
  const removing = button(
    "Delete an account",
    () => ask("Delete an account", leaving(), "Delete", remove, "danger"),
    "danger",
  );
  return [heading("Organizations", "Everyone on this server, and their month so far.", resetting, removing), rows];
}

export async function inbox({ signal }) {
  const letter = (one) =>
    h(
      "article.card.stack",
      {},
      h(
        ".row.spread",
        {},
        h(".row", {}, badge(one.category), h("strong", {}, one.sender_name), faint(when(one.created_at))),
        dangerous("Delete", "this message", "It is gone for good.", () =>
          account.send("DELETE", `/admin/feedback/${one.id}`).then(rows.reload),
        ),
      ),
      h("pre", { tabindex: 0 }, one.message),
      faint(
        Object.entries({ ...one.context, organization: one.organization_id })
          .map(([name, value]) => `${name}: ${value}`)
          .join(" · "),
      ),
    );
  const rows = await listing({
    load: (page) => account.get("/admin/feedback", page),
    limit: 10,
    draw: (messages) => messages.map(letter),
    empty: () =>
      empty("inbox", "The inbox is empty", "An agent sends feedback only after its user has seen and approved it."),
    live: signal,
  });
  return [heading("Inbox", "What users and their agents have sent you."), rows];
}
