// Templates, their builds and the builds' logs.
import { duration, fill, h, logView, when } from "../dom.js";
import { ask, dangerous, field, show } from "../forms.js";
import { every } from "../live.js";
import { badge, button, empty, faint, heading, problem, section, snippet } from "../parts.js";
import { go } from "../routing.js";
import { listing, redraw, table } from "../tables.js";

const EXAMPLE = { base: "minimal", build: { steps: [{ name: "greet", run: "echo hello >/etc/motd" }] } };
const asText = (recipe) => JSON.stringify(recipe, null, 2);

function parsed(text) {
  try {
    return JSON.parse(text.trim());
  } catch (error) {
    throw Object.assign(new Error("This is not JSON."), { hint: error.message, field: "recipe" });
  }
}

function askToBuild({ api, base, organizationPath }, name, recipe = EXAMPLE) {
  const fields = [
    field("Name", "template_slug", {
      required: true,
      placeholder: "my-tools",
      value: name,
      title: "Use small letters, digits and dashes.",
    }),
    field("Recipe", "recipe", {
      multiline: true,
      rows: 12,
      value: asText(recipe),
      spellcheck: "false",
      about: "In JSON. For YAML, Dockerfiles and local files, use keyvm template build.",
    }),
  ];
  ask("Build a template", fields, "Build", async ({ template_slug, recipe }) => {
    const body = { template_slug, recipe: parsed(recipe) };
    go(`${base}/templates/${(await api.send("POST", `${organizationPath}/template-builds`, body)).id}`);
  });
}

const rebuilding = (context, name, recipe) => button("Edit and build again", () => askToBuild(context, name, recipe));

async function buildPage(context) {
  const { api, base, organizationPath, rest, signal } = context;
  const path = `${organizationPath}/template-builds/${rest[0]}`;
  const [top, log] = [h(".stack"), logView("Log")];
  let [offset, isOver] = [0, false];

  async function follow() {
    const { build, data, next_offset } = await api.get(`${path}/log`, { offset });
    log.add(data);
    [offset, isOver] = [next_offset, build.completed_at && !data];
    const title = h(
      "",
      {},
      h("a", { href: `${base}/templates` }, "Templates"),
      h(".row", {}, h("h1", {}, `${build.template_slug}@${build.target_version}`), badge(build.state)),
    );
    redraw(
      top,
      h(
        "header.row.spread",
        {},
        title,
        !build.completed_at && button("Cancel the build", () => api.send("POST", `${path}/cancel`), "danger"),
      ),
      build.failure && problem({ message: build.failure.message, hint: build.failure.details.hint }),
      build.steps.length > 0 && table({ Step: (one) => one.name, State: (one) => badge(one.state) }, build.steps),
    );
  }
  const [{ recipe, template_slug }] = await Promise.all([api.get(path), follow()]);
  every(700, signal, () => isOver || follow().catch((error) => fill(top, problem(error))));
  return [
    top,
    section("Log"),
    log,
    recipe && [section("Recipe", rebuilding(context, template_slug, recipe)), snippet(asText(recipe))],
  ];
}

function showVersions(context, template, reload) {
  const { api } = context;
  const path = ({ version }) => `/templates/${template.slug}/versions/${version}`;
  async function showRecipe(one) {
    const { recipe } = await api.get(`${path(one)}/recipe`);
    show(
      `${template.slug}@${one.version}`,
      recipe
        ? [snippet(asText(recipe)), h("", {}, rebuilding(context, template.slug, recipe))]
        : faint("It was saved from a workspace, so it has no recipe."),
    );
  }
  const publish = (one) =>
    api
      .send("POST", `${path(one)}/publish`)
      .then(reload)
      .then(() => dialog.close());
  const columns = {
    Version: (one) => one.version,
    State: (one) => badge(one.published ? "published" : "unpublished"),
    Actions: (one) => [
      button("Recipe", () => showRecipe(one)),
      !one.published && button("Publish", () => publish(one)),
    ],
  };
  const dialog = show(template.slug, table(columns, template.versions));
}

export async function templates(context) {
  if (context.rest[0]) return buildPage(context);
  const { api, base, organizationPath, signal } = context;
  const rows = await listing({
    load: (page) => api.get("/templates", page),
    columns: {
      Name: (one) => one.slug,
      From: (one) => (one.owner === "platform" ? "keyvm" : "Your organization"),
      "In use": (one) => (one.open_version ? `Version ${one.open_version.version}` : "Unpublished"),
      Actions: (one) =>
        one.owner !== "platform" && [
          button("Versions", () => showVersions(context, one, rows.reload)),
          dangerous("Delete", one.slug, "All its versions are gone for good.", () =>
            api.send("DELETE", `/templates/${one.slug}`).then(rows.reload),
          ),
        ],
    },
    live: signal,
  });
  const builds = await listing({
    load: (page) => api.get(`${organizationPath}/template-builds`, page),
    columns: {
      Build: (one) => h("a", { href: `${base}/templates/${one.id}` }, `${one.template_slug}@${one.target_version}`),
      State: (one) => badge(one.state),
      Begun: (one) => when(one.created_at),
      Took: (one) =>
        one.completed_at && one.started_at ? duration(new Date(one.completed_at) - new Date(one.started_at)) : "–",
    },
    empty: () =>
      empty(
        "templates",
        "No builds yet",
        "A template puts tools, files and services in place before a workspace starts.",
      ),
    live: signal,
  });
  const start = button("Build a template", () => askToBuild(context), "primary");
  return [
    heading("Templates", "What workspaces start from. All projects of the organization share them.", start),
    rows,
    section("Builds"),
    builds,
  ];
}
