// The dialog that opens a workspace, and the fields that its settings share with it.
import { fill, h } from "../dom.js";
import { ask, checkbox, field, ticked } from "../forms.js";
import { networkFields, networkOf } from "../grants.js";
import { faint, notice, toast } from "../parts.js";
import { go } from "../routing.js";

const INPUT = "input:";

export const inputFields = (declared = {}, values = {}) =>
  Object.entries(declared)
    .filter(([, input]) => input.kind !== "secret")
    .map(([name, { required, description, default: usual }]) =>
      field(name, INPUT + name, {
        fills: name,
        required: required && usual == null,
        placeholder: usual,
        value: values[name],
        about: description,
      }),
    );

export const inputsOf = (values) =>
  Object.fromEntries(
    Object.entries(values).flatMap(([name, value]) =>
      name.startsWith(INPUT) && value ? [[name.slice(INPUT.length), value]] : [],
    ),
  );

export function sizeFields(caps) {
  const amount = (label, name, more) => field(label, name, { type: "number", placeholder: "The default", ...more });
  return h(
    ".columns",
    {},
    amount("CPUs", "cpu_millis", { scale: 1000, step: "any", value: caps && caps.cpu_millis / 1000 }),
    amount("Memory in MiB", "memory_mib", { value: caps?.memory_mib }),
    amount("Disk in GiB", "disk_gib", { value: caps?.disk_gib }),
  );
}

export const sizeOf = ({ cpu_millis, memory_mib, disk_gib }) => ({
  cpu_millis: cpu_millis ? Math.round(cpu_millis * 1000) : undefined,
  memory_mib: memory_mib ? Number(memory_mib) : undefined,
  disk_gib: disk_gib ? Number(disk_gib) : undefined,
});

export const secretFields = (names, bound = []) =>
  names.length
    ? h(
        "fieldset.column",
        {},
        h("legend", {}, "Secrets that its commands get"),
        names.map((name) => checkbox(name, `secret:${name}`, bound.includes(name))),
      )
    : faint("The project has no secrets yet.");

export const usableVolumes = ({ api, project }) =>
  api.all(`/projects/${project.id}/volumes`, { include_org_shared: true });
export const secretNames = async ({ api, project }) =>
  (await api.all(`/projects/${project.id}/secrets`)).map((one) => one.name);
export const usualPath = (volume) => `/mnt/${volume}`;

const unlessEmpty = (value) => (Object.values(value).some((one) => one !== undefined) ? value : undefined);

export async function openWorkspace(context) {
  const { api, base } = context;
  const [templates, volumes, secrets] = await Promise.all([
    api.all("/templates"),
    usableVolumes(context),
    secretNames(context),
  ]);
  const usable = Object.fromEntries(templates.filter((one) => one.open_version).map((one) => [one.slug, one]));
  const inputs = h(".stack", { hidden: true });
  const template = field("Template", "template", {
    options: Object.fromEntries(Object.keys(usable).map((slug) => [slug, slug])),
    value: "minimal",
  });
  template.addEventListener("change", ({ target }) => {
    fill(inputs, inputFields(usable[target.value].open_version.settings.inputs)).hidden = !inputs.children.length;
  });
  const key = field("Key", "key", {
    required: true,
    maxlength: 256,
    placeholder: "customer-42/main",
    about: "The same key always gives the same workspace.",
  });
  const more = h(
    ".stack",
    {},
    sizeFields(),
    networkFields("It may reach", null, { "": "The default, or what it has" }),
    volumes.length > 0 &&
      h(
        "fieldset.column",
        {},
        h("legend", {}, "Volumes"),
        volumes.map(({ name }) => checkbox(`${name}, at ${usualPath(name)}`, `volume:${name}`, false)),
      ),
    secretFields(secrets),
  );
  async function open(values) {
    // Whatever is left out stays as an existing workspace has it.
    const reply = await api.send("POST", "/workspaces/open", {
      key: values.key,
      template: values.template,
      inputs: unlessEmpty(inputsOf(values)),
      caps: unlessEmpty(sizeOf(values)),
      egress: values.mode ? networkOf(values) : undefined,
      volumes: unlessEmpty(Object.fromEntries(ticked(values, "volume").map((name) => [usualPath(name), name]))),
      secrets: unlessEmpty(ticked(values, "secret")),
    });
    go(`${base}/workspaces/${reply.workspace.id}`);
    if (reply.notice) toast(notice("warn", reply.notice));
    else if (reply.created === false) toast(notice("warn", "That key has a workspace already. This is it."));
  }
  const details = h("details", {}, h("summary", {}, "Size, network, volumes and secrets"), more);
  ask("Open a workspace", [key, template, inputs, details], "Open", open);
}
