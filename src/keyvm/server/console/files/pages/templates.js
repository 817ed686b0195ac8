// Templates, their builds and the builds' logs.
import { duration, every, fill, h, when } from "../dom.js";
import { ask, dangerous, field, show } from "../forms.js";
import { badge, button, empty, heading, problem, section } from "../parts.js";
import { go } from "../routing.js";
import { listing, redraw, table } from "../tables.js";

const EXAMPLE = JSON.stringify(
  { base: "minimal", build: { steps: [{ name: "greet", run: "echo hello >/etc/motd" }] } },
  null,
  2,
);
const COLOURS = /\x1b\[[0-9;?]*[A-Za-z]/g;

async function buildPage({ api, base, organizationPath, rest, signal }) {
  const path = `${organizationPath}/template-builds/${rest[0]}`;
  const [top, log, decoder] = [h(".stack"), h("pre", { tabindex: 0, "aria-label": "Log" }), new TextDecoder()];
  let [offset, isOver] = [0, false];

  async function follow() {
    const { build, data, next_offset } = await api.get(`${path}/log`, { offset });
    const followsEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    log.append(
      decoder
        .decode(
          Uint8Array.from(atob(data), (one) => one.charCodeAt(0)),
          { stream: true },
        )
        .replace(COLOURS, ""),
    );
    if (followsEnd) log.scrollTop = log.scrollHeight;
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
  await follow();
  every(700, signal, () => isOver || follow().catch((error) => fill(top, problem(error))));
  return [top, section("Log"), log];
}

function showVersions(api, template, reload) {
  const path = ({ version }) => `/templates/${template.slug}/versions/${version}`;
  const showRecipe = async (one) =>
    show(
      `${template.slug}@${one.version}`,
      h("pre", { tabindex: 0 }, JSON.stringify(await api.get(`${path(one)}/recipe`), null, 2)),
    );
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
          button("Versions", () => showVersions(api, one, rows.reload)),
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
  const fields = () => [
    field("Name", "template_slug", { required: true, placeholder: "my-tools" }),
    field("Recipe", "recipe", {
      multiline: true,
      rows: 12,
      value: EXAMPLE,
      spellcheck: "false",
      about: "In JSON. For YAML and local files, use keyvm template build.",
    }),
  ];
  async function build({ template_slug, recipe }) {
    go(
      `${base}/templates/${(await api.send("POST", `${organizationPath}/template-builds`, { template_slug, recipe: JSON.parse(recipe) })).id}`,
    );
  }
  const start = button("Build a template", () => ask("Build a template", fields(), "Build", build), "primary");
  return [
    heading("Templates", "What workspaces start from. All projects of the organization share them.", start),
    rows,
    section("Builds"),
    builds,
  ];
}
