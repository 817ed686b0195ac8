// What a workspace is given: its size, inputs, secrets, volumes and host folders.
import { bytes, h, words } from "../dom.js";
import { ask, checkbox, dangerous, field, ticked } from "../forms.js";
import { button, chips, facts, faint, notice, section, toast } from "../parts.js";
import { listing, table } from "../tables.js";
import * as opening from "./opening.js";
import { closeIdleShells } from "./terminal.js";

const access = (readOnly) => (readOnly ? "Read only" : "Read and write");
const readOnlyField = () => checkbox("Read only", "read_only", false);

function size({ api, path }, { caps }, reload) {
  async function save(values) {
    const changed = Object.entries(opening.sizeOf(values)).filter(([name, value]) => value && value !== caps[name]);
    if (!changed.length) return;
    const { result } = (await api.operate("PATCH", `${path}/caps`, Object.fromEntries(changed))) ?? {};
    const later = ["cpu", "memory", "disk"].filter((name) => result?.[name] && result[name].applies_at !== "now");
    if (later.length) toast(notice("warn", `Saved. The new ${later.join(" and ")} applies when it next starts.`));
    await reload();
  }
  return [
    section(
      "Size",
      button("Resize", () => ask("Resize", [opening.sizeFields(caps), faint("A disk only grows.")], "Save", save)),
    ),
    facts({ CPUs: caps.cpu_millis / 1000, Memory: bytes(caps.memory_mib * 2 ** 20), Disk: `${caps.disk_gib} GiB` }),
  ];
}

function inputs({ reopen }, { declared, inputs: values }) {
  if (!Object.keys(values).length && !declared) return null;
  const save = (typed) => reopen({ inputs: opening.inputsOf(typed) });
  const fields = () => [opening.inputFields(declared, values), faint("Commands that start from now on get them.")];
  return [
    section(
      "Inputs",
      button("Change the inputs", () => ask("Inputs", fields(), "Save", save)),
    ),
    Object.keys(values).length ? facts(values) : faint("None is set."),
  ];
}

function secrets(context, { secrets: bound }, reload) {
  const save = (values) =>
    context.api.send("PUT", `${context.path}/secrets`, { names: ticked(values, "secret") }).then(reload);
  async function choose() {
    const has = bound.map((one) => one.name);
    const names = new Set([...(await opening.secretNames(context)), ...has]);
    ask("Secrets", opening.secretFields([...names], has), "Save", save);
  }
  const label = ({ name, status }) => (status === "available" ? name : `${name} (${words(status).toLowerCase()})`);
  return [
    section("Secrets", button("Choose secrets", choose)),
    bound.length ? h(".card", {}, chips(bound.map(label))) : faint("It has none."),
  ];
}

function volumes(context, view, reload) {
  const { api, path } = context;
  async function attach(body) {
    try {
      await api.operate("POST", `${path}/volumes`, body);
    } catch (error) {
      if (error.reason !== "attach_needs_boot" || !(await closeIdleShells(context))) throw error;
      await api.operate("POST", `${path}/volumes`, body);
    }
    await reload();
  }
  async function choose() {
    const usable = await opening.usableVolumes(context);
    if (!usable.length) throw new Error("The project has no volumes. Create one on the page Volumes.");
    const names = Object.fromEntries(usable.map((one) => [one.id, one.name]));
    const fields = [
      field("Volume", "volume_id", { options: names }),
      field("Where", "mount_path", { placeholder: opening.usualPath("its name"), about: "An absolute path." }),
      readOnlyField(),
      faint("The first volume needs a restart, which closes the console's idle terminals."),
    ];
    ask("Attach a volume", fields, "Attach", ({ volume_id, mount_path, read_only }) =>
      attach({
        volume_id,
        mount_path: mount_path || opening.usualPath(names[volume_id]),
        mode: read_only ? "ro" : "rw",
      }),
    );
  }
  const columns = {
    Volume: (one) => one.volume_name,
    Where: (one) => h("code.wrap", {}, one.mount_path),
    Access: (one) => access(one.mode === "ro"),
    Actions: (one) =>
      dangerous("Detach", one.volume_name, "The volume keeps its files.", () =>
        api.operate("DELETE", `${path}/volumes/${one.volume_id}`).then(reload),
      ),
  };
  return [
    section("Volumes", button("Attach a volume", choose)),
    view.volumes.length ? table(columns, view.volumes) : faint("It has none."),
  ];
}

// Only the operator may give a workspace a folder of the host.
function hostFolders({ me, reopen }, { mounts }) {
  if (!me.user.is_operator) return null;
  const RESTART = "The workspace restarts: its files stay, and its processes end.";
  const replace = (wanted) => reopen({ mounts: wanted, replace_mounts: true });
  const fields = () => [
    field("Folder on the host", "host_path", { required: true }),
    field("Where", "guest_path", { required: true, placeholder: "/workspace" }),
    readOnlyField(),
    faint(RESTART),
  ];
  const add = ({ host_path, guest_path, read_only }) =>
    replace([...mounts, { host_path, guest_path, read_only: Boolean(read_only) }]);
  const columns = {
    "On the host": (one) => h("code", {}, one.host_path),
    Where: (one) => h("code.wrap", {}, one.guest_path),
    Access: (one) => access(one.read_only),
    // Without its last one, others could see the workspace, with all that it has read on the host.
    Actions: (one) =>
      mounts.length > 1 &&
      dangerous("Unmount", one.guest_path, `The host keeps the folder. ${RESTART}`, () =>
        replace(mounts.filter((other) => other !== one)),
      ),
  };
  return [
    section(
      "Host folders",
      button("Mount a folder", () => ask("Mount a folder", fields(), "Mount", add)),
    ),
    mounts.length ? table(columns, mounts) : faint("It has none."),
  ];
}

async function declaredInputs(api, { slug, version }) {
  // Its template may have been deleted since.
  const found = await api.get(`/templates/${slug}`).catch(() => null);
  const declared = found?.versions.find((one) => one.version === version)?.settings.inputs ?? {};
  return opening.inputFields(declared).length ? declared : null;
}

export async function settings(context) {
  const { api, path, view, signal } = context;
  const declared = await declaredInputs(api, view.template);
  const reload = () => shown.reload();
  const reopen = (changes) =>
    api.operate("POST", "/workspaces/open", { key: view.workspace_key, ...changes }).then(reload);
  const parts = view.mode === "processful" ? [size, inputs, secrets, volumes, hostFolders] : [inputs, secrets];
  const shown = await listing({
    async load() {
      const [{ caps, volumes, mounts }, { inputs }, { secrets }] = await Promise.all(
        ["", "/inputs", "/secrets"].map((suffix) => api.get(path + suffix)),
      );
      return { data: [{ caps, volumes, mounts, inputs, secrets, declared }] };
    },
    draw: ([state]) => parts.map((part) => part({ ...context, reopen }, state, reload)),
    live: signal,
  });
  return shown;
}
