// The project's API keys, and with them its MCP connectors.
import { account } from "../api.js";
import { h, when } from "../dom.js";
import { ask, dangerous, field, show } from "../forms.js";
import { grantFields, grantOf, networkFields, networkOf, networkText, TOOLS } from "../grants.js";
import { badge, button, chips, empty, facts, faint, heading, notice, section, snippet } from "../parts.js";
import { listing } from "../tables.js";

const DAY_MILLISECONDS = 86_400_000;
const stateOf = (key) =>
  key.revoked_at ? "revoked" : key.expires_at && new Date(key.expires_at) < Date.now() ? "expired" : "active";

const reachOf = ({ egress_ceiling, secrets, host_folders }) =>
  [
    egress_ceiling && `Network: ${networkText(egress_ceiling)}`,
    secrets && `Secrets: ${secrets.join(", ") || "none"}`,
    host_folders && "Host folders",
  ].filter(Boolean);

async function ceiling(project, manages, signal) {
  const path = `/projects/${project.id}`;
  const shown = await listing({
    load: async () => ({ data: [await account.get(path)] }),
    draw: ([one]) => facts({ "At most, workspaces and builds may reach": networkText(one.egress_ceiling) }),
    live: signal,
  });
  async function edit() {
    const fields = [
      faint("It holds for every key and person, and at once for the workspaces that exist."),
      networkFields("At most, they may reach", (await account.get(path)).egress_ceiling),
    ];
    ask(`The network ceiling of ${project.name}`, fields, "Save", (values) =>
      account.send("PUT", `${path}/egress-ceiling`, networkOf(values)).then(shown.reload),
    );
  }
  return [section("The project's network ceiling", manages && button("Change", edit)), shown];
}

export async function keys({ project, me, manages, organizationPath, signal }) {
  const members = await account.all(`${organizationPath}/members`);
  const makerOf = ({ created_by }) =>
    created_by ? (members.find((one) => one.user_id === created_by)?.email ?? "A former member") : "The operator";
  const path = `/projects/${project.id}/api-keys`;
  const mayRevoke = (key) => !key.revoked_at && !key.is_operator && (manages || key.created_by === me.user.id);
  const rows = await listing({
    load: (page) => account.get(path, page),
    columns: {
      Name: (one) => [one.name, faint(h("code", {}, `sfk_${one.key_id.slice(0, 6)}…`))],
      Tools: ({ tool_permissions: tools }) =>
        tools.length === Object.keys(TOOLS).length ? "All" : chips(tools.map((tool) => TOOLS[tool])),
      Reach: (one) => chips(reachOf(one)),
      State: (one) => [badge(stateOf(one)), one.expires_at && faint("Expires ", when(one.expires_at))],
      "Made by": (one) => [h("span.wrap", {}, makerOf(one)), faint(when(one.created_at))],
      "Last used": (one) => (one.last_used_at ? when(one.last_used_at) : "Never"),
      Actions: (one) =>
        mayRevoke(one) &&
        dangerous("Revoke", one.name, "Whatever uses it is cut off at once.", () =>
          account.send("DELETE", `${path}/${one.id}`).then(rows.reload),
        ),
    },
    empty: () =>
      empty("keys", "No keys yet", "Make one for each program or agent, so that you can revoke them one by one."),
    live: signal,
  });
  async function create(values) {
    const { name, days } = values;
    const expires_at = Number(days) ? new Date(Date.now() + days * DAY_MILLISECONDS) : null;
    const { secret } = await account.send("POST", path, { name, expires_at, ...grantOf(values) });
    await rows.restart();
    // After the form has closed and given the keyboard back.
    setTimeout(() => show("Your new key", snippet(secret), notice("warn", "Copy it now. It cannot be shown again.")));
  }
  const fields = () => [
    field("Name", "name", { required: true, maxlength: 100, placeholder: "production" }),
    grantFields(me),
    field("Expires", "days", { options: { 0: "Never", 7: "In 7 days", 30: "In 30 days", 365: "In a year" } }),
  ];
  return [
    heading(
      "API keys",
      "Each opens this project alone. MCP connectors are listed here too.",
      button("Create a key", () => ask("Create a key", fields(), "Create", create), "primary"),
    ),
    rows,
    await ceiling(project, manages, signal),
  ];
}
