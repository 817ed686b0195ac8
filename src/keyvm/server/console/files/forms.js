// Forms and dialogs.
import { fill, h, list } from "./dom.js";
import { button, faint, problem, select } from "./parts.js";

export const TOOLS = {
  exec: "Commands",
  files: "Files",
  pty: "Terminals",
  process: "Processes",
  git: "Git",
  browser: "Browser",
  computer: "Desktop",
};
export const NETWORKS = {
  internet: "The public internet",
  registries: "Package registries and the hosts below",
  allowlist: "Only the hosts below",
  none: "Nothing",
};
let fields = 0;

export function field(label, name, { about, options, multiline, value, ...attributes } = {}) {
  const id = `field-${++fields}`;
  const control = options
    ? select(label, options, value)
    : multiline
      ? h("textarea", attributes, value)
      : h("input", { autocomplete: "off", value, ...attributes });
  Object.assign(control, { id, name });
  return h(".field", {}, h("label", { for: id }, label), control, about && faint(about));
}

export const checkbox = (label, name, checked, value = "on") =>
  h("label.row", {}, h("input", { type: "checkbox", name, checked, value }), label);

// The list of hosts is shown only for the modes that have one.
export function networkFields(label, policy) {
  const mode = field(label, "mode", { options: NETWORKS, value: policy?.mode });
  const hosts = field("Hosts", "allow", {
    multiline: true,
    value: policy?.allow.join("\n"),
    about: "One on each line: a domain, *.domain or an address range.",
  });
  const follow = () => (hosts.hidden = !hasHosts(mode.querySelector("select").value));
  mode.addEventListener("change", follow);
  follow();
  return [mode, hosts];
}

const hasHosts = (mode) => ["registries", "allowlist"].includes(mode);
export const networkOf = ({ mode, allow }) => ({ mode, allow: hasHosts(mode) ? list(allow) : [] });

export function networkText(policy) {
  const parts = [policy?.mode === "registries" && "Package registries", ...(policy?.allow ?? [])].filter(Boolean);
  return parts.join(", ") || NETWORKS[policy && policy.mode !== "internet" ? "none" : "internet"];
}

// What a key or a connector is given. `grantOf` reads it back.
export function grantFields(me) {
  const names = field("Secrets", "secrets", { placeholder: "API_TOKEN DB_PASSWORD", about: "Leave it empty for none." });
  const limited = checkbox("Limit it to some secrets", "limits_secrets", false);
  names.hidden = true;
  limited.addEventListener("change", ({ target }) => (names.hidden = !target.checked));
  return [
    toolChoice(),
    networkFields("At most, its workspaces may reach"),
    limited,
    names,
    me.user.is_operator && checkbox("Let it work in the folders that you have mounted", "host_folders", false),
  ];
}

export const grantOf = (values) => ({
  tool_permissions: values.tools,
  egress_ceiling: networkOf(values),
  secrets: values.limits_secrets ? list(values.secrets) : null,
  host_folders: Boolean(values.host_folders),
});

const toolChoice = () =>
  h(
    "fieldset",
    {},
    h("legend", {}, "Tools that it may use"),
    Object.entries(TOOLS).map(([tool, label]) => checkbox(label, "tools", true, tool)),
  );

// `submit` gets the values by name. What it throws is shown in the form, which keeps what was typed.
export function form(content, label, submit, { kind = "", beside } = {}) {
  const [trouble, send] = [h("", { hidden: true }), h(`button.primary.${kind}`, {}, label)];
  async function onsubmit(event) {
    event.preventDefault();
    if (send.ariaBusy) return;
    const data = new FormData(event.target);
    [send.ariaBusy, trouble.hidden] = ["true", true];
    try {
      await submit({ ...Object.fromEntries(data), tools: data.getAll("tools") });
    } catch (error) {
      fill(trouble, problem(error)).hidden = false;
    }
    send.ariaBusy = null;
  }
  return h("form.stack", { onsubmit }, content, trouble, h("footer.row", {}, beside, send));
}

function modal(title, build) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() });
  document.body.append(
    fill(
      dialog,
      h(
        ".stack",
        {},
        h("h2", {}, title),
        build(() => dialog.close()),
      ),
    ),
  );
  dialog.showModal();
  return dialog;
}

export const show = (title, ...content) =>
  modal(title, (close) => [content, h("footer.row", {}, button("Close", close))]);

export function ask(title, content, label, submit, kind) {
  modal(title, (close) =>
    form(content, label, (values) => submit(values).then(close), { kind, beside: button("Cancel", close) }),
  );
}

// A button for something that cannot be undone.
export const dangerous = (label, thing, about, work) =>
  button(label, () => ask(`${label} ${thing}?`, faint(about), label, work, "danger"), "danger");
