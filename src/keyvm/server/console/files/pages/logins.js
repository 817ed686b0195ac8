// Saved logins, the page that an agent's link leads to, and agent accounts.
import { account, session } from "../api.js";
import { fill, h, list, when } from "../dom.js";
import { ask, checkbox, dangerous, field, form, show } from "../forms.js";
import { badge, button, chips, door, empty, faint, heading, notice, snippet } from "../parts.js";
import { signInFirst } from "../routing.js";
import { listing } from "../tables.js";

const SCOPES = { project: "This project", agents: "Every project" };
// So that the browser does not offer the console's own password.
const secret = (label, name, more) => field(label, name, { type: "password", autocomplete: "new-password", ...more });
const authenticator = (about) => secret("Authenticator key", "totp", { about });
const usernameField = (value) => field("Username", "username", { required: true, maxlength: 256, value });
const elsewhere = (origins = []) =>
  field("Also on these sites", "origins", {
    fills: "related_origins",
    value: origins.join(" "),
    placeholder: "Optional, as login.example.com",
  });

export const credentialFields = (username) => [
  usernameField(username),
  secret("Password", "password", { required: true, maxlength: 1024 }),
  authenticator("Optional. The key or otpauth:// address that the site shows when you set up one-time codes."),
  field("For", "scope", { options: SCOPES }),
];

export const credentialOf = ({ username, password, totp, scope }) => ({
  username,
  password,
  totp: totp ? { secret: totp } : null,
  scope,
});

export async function saveLogin(token) {
  if (!session.token) return signInFirst();
  const asked = await account.send("POST", "/site-logins/links/preview", { token });
  const body = h(".stack");
  async function save(values) {
    await account.send("POST", "/site-logins/links/redeem", { token, credential: credentialOf(values) });
    const onward = h("a", { href: `/console/${asked.project_id}/logins` }, "See your logins");
    fill(body, notice("good", "Saved. You can tell the agent, and close this page."), onward);
  }
  fill(
    body,
    notice("cool", "It is filled in only on ", h("strong", {}, asked.site), ". Check that this is the site you mean."),
    faint(
      `An agent with the key “${asked.requested_by}” of the project “${asked.project_name}” asks for it. It is not told the `,
      "password, but code in its workspace can read it during a sign-in.",
    ),
    form(credentialFields(asked.username), "Save", save),
  );
  return door("Save a login", body);
}

async function reveal(login) {
  const { password, totp } = await account.send("POST", `/site-logins/${login.id}/reveal`);
  const values = Object.entries({ Password: password, "Authenticator key": totp?.secret }).filter(([, one]) => one);
  show(
    `${login.username} at ${login.site}`,
    values.map(([name, value]) => [faint(name), snippet(value)]),
    login.passkey_count > 0 && faint(h("code", {}, "keyvm logins reveal"), " prints its passkeys."),
  );
}

function edit(login, project, reload) {
  const fields = [
    usernameField(login.username),
    secret("Password", "password", { maxlength: 1024, about: "Leave it empty to keep it." }),
    authenticator("Leave it empty to keep it."),
    login.has_totp && checkbox("Remove the authenticator key", "drops_totp", false),
    elsewhere(login.related_origins),
    field("For", "scope", { options: SCOPES, value: login.scope }),
  ];
  ask(
    `Change the login for ${login.site}`,
    fields,
    "Save",
    ({ username, password, totp, drops_totp, origins, scope }) =>
      account
        .send("PATCH", `/site-logins/${login.id}`, {
          username,
          password: password || undefined,
          totp: totp ? { secret: totp } : drops_totp ? null : undefined,
          related_origins: list(origins),
          scope,
          project_id: project.id,
        })
        .then(reload),
  );
}

export async function logins({ api, project, me, manages, signal }) {
  const isOwn = (login) => !login.is_taken_over && (login.owner_user_id ? login.owner_user_id === me.user.id : manages);
  const held = (one) => [one.has_password && "Password", one.has_totp && "Codes", one.passkey_count && "Passkey"];
  const rows = await listing({
    load: () => api.get("/site-logins"),
    columns: {
      Login: (one) => [one.site, faint(one.username)],
      Has: (one) => chips(held(one).filter(Boolean)),
      For: (one) => SCOPES[one.scope],
      "Saved by": ({ created_by: { kind, name }, is_taken_over }) => [
        kind === "agent" ? `An agent (${name})` : name,
        is_taken_over && faint("Taken over when they left"),
      ],
      Used: (one) => when(one.last_used_at),
      Actions: (one) => [
        isOwn(one) && [button("Reveal", () => reveal(one)), button("Change", () => edit(one, project, rows.reload))],
        (isOwn(one) || manages) &&
          dangerous("Delete", one.username, "A browser that is signed in with it stays so.", () =>
            account.send("DELETE", `/site-logins/${one.id}`).then(rows.reload),
          ),
      ],
    },
    empty: () => empty("logins", "No logins yet", "Save one, and an agent can sign in with it once that is allowed."),
    live: signal,
  });
  const fields = () => [
    field("Site", "site", { required: true, placeholder: "https://example.com" }),
    credentialFields(),
    elsewhere(),
  ];
  const save = (values) =>
    api
      .send("POST", "/site-logins", {
        ...credentialOf(values),
        site: values.site,
        related_origins: list(values.origins),
      })
      .then(rows.reload);
  return [
    heading(
      "Logins",
      "Agents sign in with these without being told the password.",
      button("Save a login", () => ask("Save a login", fields(), "Save", save), "primary"),
    ),
    rows,
  ];
}

// As in a .env file. An error names the line by its number, since the line may be a secret.
function variablesOf(text) {
  const lines = text.split("\n").map((line, index) => [line.trim(), index + 1]);
  const pairs = lines
    .filter(([line]) => line && !line.startsWith("#"))
    .map(([line, number]) => {
      const [, name, , value] = line.match(/^(?:export\s+)?(\w+)\s*=\s*(["']?)(.+)\2$/) ?? [];
      if (!name) throw Object.assign(new Error(`Line ${number} is not NAME=value.`), { field: "variables" });
      return [name, value];
    });
  return Object.fromEntries(pairs);
}

export async function agentAccounts({ api, manages, signal }) {
  const variables = () =>
    field("Variables", "variables", {
      multiline: true,
      required: true,
      spellcheck: "false",
      placeholder: "MODEL_API_KEY=…",
      about: "NAME=value, one on each line. They are never shown again.",
    });
  const send = (method, path, body) => api.send(method, `/agent-accounts${path}`, body).then(rows.reload);
  const replace = (one) => (values) => send("PATCH", `/${one.id}`, { variables: variablesOf(values.variables) });
  const rows = await listing({
    load: async () => ({ data: (await api.get("/agent-accounts")).accounts }),
    columns: {
      Label: (one) => one.label,
      Provider: (one) => one.provider,
      State: (one) => badge(one.active ? "active" : "spare"),
      Variables: (one) => chips(one.variable_names),
      Actions: (one) =>
        manages && [
          !one.active && button("Use", () => send("POST", `/${one.id}/activate`)),
          button("Replace", () => ask(`New variables for ${one.label}`, variables(), "Save", replace(one))),
          dangerous("Delete", one.label, "Its values are gone for good.", () => send("DELETE", `/${one.id}`)),
        ],
    },
    empty: () =>
      empty("agent-accounts", "No agent accounts yet", "Add one for each of your accounts at a model's provider."),
    live: signal,
  });
  const fields = () => [
    field("Label", "label", { required: true, maxlength: 100, placeholder: "work" }),
    field("Provider", "provider", { required: true, value: "default", about: "Each has one active account." }),
    variables(),
  ];
  const add = ({ label, provider, variables }) =>
    send("POST", "", { label, provider: provider.toLowerCase(), variables: variablesOf(variables) });
  return [
    heading(
      "Agent accounts",
      "Every command in the organization gets the variables of the active ones.",
      manages && button("Add an account", () => ask("Add an account", fields(), "Save", add), "primary"),
    ),
    rows,
  ];
}
