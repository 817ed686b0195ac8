// Who changed what.
import { account } from "../api.js";
import { h, words } from "../dom.js";
import { badge, button, empty, heading, select } from "../parts.js";
import { listing } from "../tables.js";

export async function audit({ organizationPath }) {
  const [path, filters] = [`${organizationPath}/audit-events`, {}];
  const rows = await listing({
    load: (page) => account.get(path, { ...page, ...filters }),
    columns: {
      Action: (one) => words(one.action),
      Target: (one) => h("span.wrap", {}, one.target_name ?? one.target_id ?? "–"),
      Who: (one) => h("span.wrap", {}, one.actor_type === "user" ? one.actor_name : `Key: ${one.actor_name}`),
      Outcome: (one) => badge(one.outcome),
      From: (one) => one.address,
      Time: (one) => new Date(one.created_at).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" }),
    },
    empty: () => empty("audit", "No events", "Every change by a person or a key is listed here for 400 days."),
  });
  const filter = (label, name, options) =>
    select(label, options, "", (value) => {
      filters[name] = value;
      rows.restart();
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
      filter("Who", "actor_type", { "": "People and keys", user: "People", api_key: "Keys" }),
      filter("Outcome", "outcome", { "": "Any outcome", success: "Success", denied: "Denied", failure: "Failure" }),
    ),
    rows,
  ];
}
