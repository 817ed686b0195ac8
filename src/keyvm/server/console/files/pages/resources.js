// Volumes and secrets.
import { bytes, list, when } from "../dom.js";
import { ask, checkbox, dangerous, field } from "../forms.js";
import { button, chips, empty, heading } from "../parts.js";
import { listing } from "../tables.js";

export async function volumes({ api, project, signal }) {
  const path = `/projects/${project.id}/volumes`;
  const rows = await listing({
    load: (page) => api.get(path, { ...page, include_org_shared: true }),
    columns: {
      Name: (one) => one.name,
      Used: (one) => `${bytes(one.usage.used_bytes)} of ${one.quota_gib} GiB`,
      For: (one) => (one.org_shared ? "The organization" : "This project"),
      Created: (one) => when(one.created_at),
      Actions: (one) =>
        one.project_id === project.id &&
        dangerous("Delete", one.name, "Its files are gone for good.", () =>
          api.send("DELETE", `${path}/${one.id}`).then(rows.reload),
        ),
    },
    empty: () => empty("volumes", "No volumes yet", "Create one, and attach it to workspaces in their Settings."),
    live: signal,
  });
  const fields = () => [
    field("Name", "name", { required: true, title: "Use letters, digits, dots, dashes and underscores." }),
    field("Quota in GiB", "quota", { fills: "quota_gib", type: "number", min: 1, value: 1, required: true }),
    checkbox("Share it with the organization's other projects", "shared", false),
  ];
  const create = ({ name, quota, shared }) =>
    api.send("POST", path, { name, quota_gib: Number(quota), org_shared: Boolean(shared) }).then(rows.reload);
  return [
    heading(
      "Volumes",
      "Folders that workspaces share, and that outlive them.",
      button("Create a volume", () => ask("Create a volume", fields(), "Create", create), "primary"),
    ),
    rows,
  ];
}

export async function secrets({ api, project, signal }) {
  const path = `/projects/${project.id}/secrets`;
  const valueField = () => field("Value", "value", { multiline: true, required: true, spellcheck: "false" });
  const rotate =
    (secret) =>
    ({ value }) =>
      api.send("POST", `/secrets/${secret.id}/versions`, { value }).then(rows.reload);
  const rows = await listing({
    load: (page) => api.get(path, page),
    columns: {
      Name: (one) => one.name,
      Version: (one) => one.version,
      "Only for": (one) => chips(one.allowed_hosts ?? []),
      Changed: (one) => when(one.updated_at),
      Actions: (one) => [
        button("Replace", () => ask(`A new value for ${one.name}`, valueField(), "Save", rotate(one))),
        dangerous("Delete", one.name, "Every workspace loses it.", () =>
          api.send("DELETE", `/secrets/${one.id}`).then(rows.reload),
        ),
      ],
    },
    empty: () =>
      empty(
        "secrets",
        "No secrets yet",
        "Add one, and choose it in a workspace's Settings. Its commands then get it as a variable.",
      ),
    live: signal,
  });
  const fields = () => [
    field("Name", "name", {
      required: true,
      placeholder: "API_TOKEN",
      pattern: "[A-Z_][A-Z0-9_]*",
      title: "Capital letters, digits and underscores",
    }),
    valueField(),
    field("Only for these hosts", "hosts", {
      fills: "allowed_hosts",
      placeholder: "api.example.com",
      about: "Optional. Commands then get a placeholder, and never see the value.",
    }),
  ];
  const create = ({ name, value, hosts }) =>
    api.send("POST", path, { name, value, allowed_hosts: list(hosts).length ? list(hosts) : null }).then(rows.reload);
  return [
    heading(
      "Secrets",
      "Values that commands get. They are never shown again.",
      button("Add a secret", () => ask("Add a secret", fields(), "Save", create), "primary"),
    ),
    rows,
  ];
}
