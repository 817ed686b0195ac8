// The project's API keys, and with them its MCP connectors.
import { account } from "../api.js";
import { h, when } from "../dom.js";
import { ask, dangerous, field, show, toolChoice, TOOLS } from "../forms.js";
import { badge, button, chips, empty, heading, notice, snippet } from "../parts.js";
import { listing } from "../tables.js";

const DAY_MILLISECONDS = 86_400_000;
const stateOf = (key) =>
  key.revoked_at ? "revoked" : key.expires_at && new Date(key.expires_at) < Date.now() ? "expired" : "active";

export async function keys({ project, me, manages }) {
  const path = `/projects/${project.id}/api-keys`;
  const mayRevoke = (key) => !key.revoked_at && !key.is_operator && (manages || key.created_by === me.user.id);
  const rows = await listing({
    load: (page) => account.get(path, page),
    columns: {
      Name: (one) => one.name,
      Key: (one) => h("code", {}, `sfk_${one.key_id.slice(0, 6)}…`),
      Tools: ({ tool_permissions: tools }) =>
        tools.length === Object.keys(TOOLS).length ? "All" : chips(tools.map((tool) => TOOLS[tool])),
      State: (one) => badge(stateOf(one)),
      Created: (one) => when(one.created_at),
      Expires: (one) => when(one.expires_at),
      Actions: (one) =>
        mayRevoke(one) &&
        dangerous("Revoke", one.name, "Whatever uses it is cut off at once.", () =>
          account.send("DELETE", `${path}/${one.id}`).then(rows.reload),
        ),
    },
    empty: () =>
      empty("keys", "No keys yet", "Make one for each program or agent, so that you can revoke them one by one."),
  });
  async function create({ name, tools, days }) {
    const expires_at = Number(days) ? new Date(Date.now() + days * DAY_MILLISECONDS) : null;
    const { secret } = await account.send("POST", path, { name, tool_permissions: tools, expires_at });
    await rows.restart();
    // After the form has closed and given the keyboard back.
    setTimeout(() => show("Your new key", snippet(secret), notice("warn", "Copy it now. It cannot be shown again.")));
  }
  const fields = () => [
    field("Name", "name", { required: true, maxlength: 100, placeholder: "production" }),
    toolChoice(),
    field("Expires", "days", { options: { 0: "Never", 7: "In 7 days", 30: "In 30 days", 365: "In a year" } }),
  ];
  return [
    heading(
      "API keys",
      "Each opens this project alone. MCP connectors are listed here too.",
      button("Create a key", () => ask("Create a key", fields(), "Create", create), "primary"),
    ),
    rows,
  ];
}
