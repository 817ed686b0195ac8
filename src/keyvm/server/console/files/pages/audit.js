// Who changed what.
import { account } from "../api.js";
import { h, words } from "../dom.js";
import { badge, button, empty, faint, heading, select } from "../parts.js";
import { listing } from "../tables.js";

export async function audit({ organization, organizationPath, projects, signal }) {
  const [path, filters] = [`${organizationPath}/audit-events`, {}];
  const members = await account.all(`${organizationPath}/members`);
  const people = Object.fromEntries(members.map((one) => [one.user_id, one.email]));
  const ours = projects.filter((one) => one.organization.id === organization.id);
  const projectNames = Object.fromEntries(ours.map((one) => [one.id, one.name]));
  const rows = await listing({
    load: (page) => account.get(path, { ...page, ...filters }),
    columns: {
      Action: (one) => [words(one.action), one.target_name && faint(one.target_name)],
      Project: (one) => (one.project_id ? (projectNames[one.project_id] ?? "A deleted one") : "All"),
      Who: (one) => h("span.wrap", {}, one.actor_type === "user" ? one.actor_name : `Key: ${one.actor_name}`),
      Outcome: (one) => badge(one.outcome),
      From: (one) => one.address,
      Time: (one) => new Date(one.created_at).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" }),
    },
    empty: () => empty("audit", "No events", "Every change by a person or a key is listed here for 400 days."),
    live: signal,
  });
  function narrow(name, value) {
    filters[name] = value;
    rows.restart();
  }
  const filter = (label, name, options) => select(label, options, "", (value) => narrow(name, value));
  const search = h("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search",
    maxlength: 200,
    oninput: ({ target }) => narrow("search", target.value.trim()),
  });
  const save = (format) =>
    button(`Export ${format.toUpperCase()}`, () =>
      account.download(`audit.${format}`, `${path}/export`, { ...filters, format }),
    );
  return [
    heading("Audit log", "Sign-ins, and changes by people and keys.", save("csv"), save("ndjson")),
    h(
      ".row",
      {},
      search,
      filter("Person", "actor_id", { "": "Anyone", ...people }),
      filter("In project", "project_id", { "": "Any project", ...projectNames }),
      filter("Who", "actor_type", { "": "People and keys", user: "People", api_key: "Keys" }),
      filter("Outcome", "outcome", { "": "Any outcome", success: "Success", denied: "Denied", failure: "Failure" }),
    ),
    rows,
  ];
}
