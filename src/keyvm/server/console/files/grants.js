// The fields that say what a workspace or a key may reach.
import { h, list } from "./dom.js";
import { checkbox, field, ticked } from "./forms.js";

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

// The list of hosts is shown only for the modes that have one.
export function networkFields(label, policy, more = {}) {
  const mode = field(label, "mode", { options: { ...more, ...NETWORKS }, value: policy?.mode });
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
  const names = field("Secrets", "secrets", {
    placeholder: "API_TOKEN DB_PASSWORD",
    about: "Leave it empty for none.",
  });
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
  tool_permissions: ticked(values, "tool"),
  egress_ceiling: networkOf(values),
  secrets: values.limits_secrets ? list(values.secrets) : null,
  host_folders: Boolean(values.host_folders),
});

const toolChoice = () =>
  h(
    "fieldset",
    {},
    h("legend", {}, "Tools that it may use"),
    Object.entries(TOOLS).map(([tool, label]) => checkbox(label, `tool:${tool}`, true)),
  );
