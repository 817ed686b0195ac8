// Renaming and deleting the organization and its projects.
import { account, Api } from "../api.js";
import { h, when } from "../dom.js";
import { ask, confirmByName, field } from "../forms.js";
import { button, facts, faint, heading, section } from "../parts.js";
import { go } from "../routing.js";
import { table } from "../tables.js";
import { newProject } from "./person.js";

function inWords(contents) {
  const parts = Object.entries(contents).flatMap(([name, count]) => {
    const plural = name.replace("_", " ").replace("api", "API");
    return count ? `${count} ${count === 1 ? plural.slice(0, -1) : plural}` : [];
  });
  return parts.length ? `These are gone for good with it: ${parts.join(", ")}.` : "It holds nothing.";
}

async function emptyProject({ id }) {
  const api = new Api(id);
  for (const workspace of await api.all("/workspaces", { lifetime: "any", purpose: "any" }))
    await api.operate("DELETE", `/workspaces/${workspace.id}`);
  for (const volume of await api.all(`/projects/${id}/volumes`))
    await api.send("DELETE", `/projects/${id}/volumes/${volume.id}`);
}

const renaming = (path, name) =>
  button("Rename", () =>
    ask(`Rename ${name}`, field("Name", "name", { required: true, maxlength: 100, value: name }), "Save", (values) =>
      account.send("PATCH", path, { name: values.name }).then(() => go(location.pathname, { replace: true })),
    ),
  );

function deleting(path, name, projects, next) {
  async function remove(confirm_name) {
    const send = () => account.send("DELETE", path, undefined, { confirm_name });
    await send().catch(async (error) => {
      // Any other refusal would still stand after the workspaces were gone.
      if (error.reason !== "not_empty") throw error;
      for (const project of projects) await emptyProject(project);
      await send();
    });
    go(next, { replace: true });
  }
  async function confirm() {
    const contents = await account.get(`${path}/contents`);
    confirmByName(name, [inWords(contents), " Its usage and audit log are kept."], remove);
  }
  return button("Delete", confirm, "danger");
}

export async function organizationPage(context) {
  const { organization, organizationPath, project } = context;
  const projects = context.projects.filter((one) => one.organization.id === organization.id);
  const columns = {
    Project: (one) => one.name,
    Created: (one) => when(one.created_at),
    Actions: (one) => [
      renaming(`/projects/${one.id}`, one.name),
      projects.length > 1 &&
        deleting(`/projects/${one.id}`, one.name, [one], one === project ? "/console/" : location.pathname),
    ],
  };
  return [
    heading("Settings", "The organization and its projects."),
    section(
      "Organization",
      renaming(organizationPath, organization.name),
      organization.role === "owner" && deleting(organizationPath, organization.name, projects, "/console/"),
    ),
    facts({ Name: organization.name, Id: h("code", {}, organization.id) }),
    section(
      "Projects",
      button("New project", () => newProject(context)),
    ),
    table(columns, projects),
    projects.length === 1 && faint("The last project goes only with the organization."),
  ];
}
