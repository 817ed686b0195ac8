// The project's workspaces.
import { bytes, h, when } from "../dom.js";
import { button, chips, empty, heading, select } from "../parts.js";
import { listing } from "../tables.js";
import { openWorkspace } from "./opening.js";
import { labelsOf } from "./records.js";
import { stateOf, workspace } from "./workspace.js";

export const COLUMNS = ({ base }) => ({
  Key: (one) => h("a", { href: `${base}/workspaces/${one.id}` }, one.workspace_key),
  State: stateOf,
  Template: (one) => one.image ?? one.template.slug,
  Memory: (one) => (one.caps.memory_mib ? bytes(one.caps.memory_mib * 2 ** 20) : "–"),
  Labels: (one) => chips(labelsOf(one)),
  Created: (one) => when(one.created_at),
});

export async function workspaces(context) {
  if (context.rest[0]) return workspace(context);
  const filters = { key_prefix: "", state: "" };
  const open = (kind) => button("Open a workspace", () => openWorkspace(context), kind);
  const rows = await listing({
    load: (page) => context.api.get("/workspaces", { ...page, ...filters, lifetime: "any", newest_first: true }),
    columns: COLUMNS(context),
    live: context.signal,
    empty: () =>
      filters.key_prefix || filters.state
        ? empty("workspaces", "Nothing fits", "The search is for how a key begins, and letter case counts.")
        : empty(
            "workspaces",
            "No workspaces yet",
            "Each key names a Linux computer that keeps its files, memory and processes.",
            h("a", { href: `${context.base}/setup` }, "Connect an agent"),
          ),
  });
  const filter = (name) => (value) => {
    filters[name] = value;
    rows.restart();
  };
  const search = h("input", {
    type: "search",
    placeholder: "Key begins with…",
    "aria-label": "Key begins with",
    oninput: ({ target }) => filter("key_prefix")(target.value.trim()),
  });
  const states = { "": "Any state", running: "Awake or parked", suspended: "Suspended", failed: "Failed" };
  return [
    heading("Workspaces", "An idle one is frozen, then hibernated. Its next call wakes it.", open("primary")),
    h(".row", {}, search, select("State", states, "", filter("state"))),
    rows,
  ];
}
