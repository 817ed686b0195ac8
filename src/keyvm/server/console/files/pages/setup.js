// From nothing to an agent with a workspace.
import { account } from "../api.js";
import { fill, h } from "../dom.js";
import { TOOLS } from "../grants.js";
import { button, card, faint, heading, notice, snippet, switcher } from "../parts.js";
import { listing } from "../tables.js";
import { COLUMNS } from "./workspaces.js";

// The key is kept in memory alone, and only for as long as the session that made it.
let newKey = null;
addEventListener("sessionchange", () => (newKey = null));

export function keepNewKey(made) {
  newKey = made;
}

function clients(secret) {
  const json = (value) => snippet(JSON.stringify(value, null, 2));
  const url = `${location.origin}/mcp`;
  const env = { KEYVM_API_URL: location.origin, KEYVM_API_KEY: secret };
  const headers = { Authorization: `Bearer ${secret}` };
  const python = `import keyvm

with keyvm.Client(api_url="${location.origin}", api_key="${secret}") as client:
    print(client.open("hello", template="minimal").commands.run("uname -a").stdout)`;
  return switcher({
    "URL and sign-in": [
      faint(
        "Give this address to a client that takes remote MCP servers. It sends you here to choose a project, and needs no key.",
      ),
      snippet(url),
    ],
    "URL and key": [
      faint("For your client's MCP settings."),
      json({ mcpServers: { keyvm: { type: "http", url, headers } } }),
    ],
    "Local server": [
      faint("Where keyvm is installed. This one can also build templates from local files."),
      json({ mcpServers: { keyvm: { command: "keyvm", args: ["mcp"], env } } }),
    ],
    Python: snippet(python),
    Shell: snippet(
      `${Object.entries(env)
        .map(([name, value]) => `export ${name}=${value}`)
        .join("\n")}\nkeyvm ws open hello --template minimal`,
    ),
  });
}

export async function setup(context) {
  const { api, project, signal } = context;
  const [key, client] = [h(".stack"), h(".stack")];
  async function create() {
    keepNewKey(
      await account.send("POST", `/projects/${project.id}/api-keys`, {
        name: "Setup key",
        tool_permissions: Object.keys(TOOLS),
      }),
    );
    draw();
  }
  function draw() {
    const secret = newKey?.api_key.project_id === project.id && newKey.secret;
    const offer = [
      faint("A key opens this project's workspaces, and nothing else."),
      h("", {}, button("Create a key", create, "primary")),
    ];
    fill(
      key,
      secret
        ? [snippet(secret), notice("warn", "Copy it now. Only its hash is stored, so it cannot be shown again.")]
        : offer,
    );
    fill(client, clients(secret || "YOUR_KEY"));
  }
  draw();
  const first = await listing({
    load: async () => ({
      data: (await api.get("/workspaces", { limit: 3, lifetime: "any", newest_first: true })).data,
    }),
    columns: COLUMNS(context),
    empty: () => faint("Ask your agent to open the workspace “hello” and run a command. It will show up here."),
    live: signal,
  });
  return [
    heading("Setup", "Give your agent a computer in three steps."),
    card("1. Get a key", key),
    card("2. Connect a client", client),
    card("3. Open a workspace", first),
  ];
}
