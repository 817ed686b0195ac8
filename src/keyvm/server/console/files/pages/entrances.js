// The pages outside the frame: signing in, and those that a link leads to.
import { account, session } from "../api.js";
import { h } from "../dom.js";
import { confirmByName, field, form } from "../forms.js";
import { grantFields, grantOf } from "../grants.js";
import { button, door, faint, notice, toast } from "../parts.js";
import { go, signInFirst } from "../routing.js";
import { saveLogin } from "./logins.js";
import { keepNewKey } from "./setup.js";

export const newPassword = (name, label = "New password") =>
  field(label, name, {
    type: "password",
    required: true,
    minlength: 12,
    autocomplete: "new-password",
    about: "At least 12 characters.",
  });
const email = (more) => field("Email", "email", { type: "email", required: true, autocomplete: "username", ...more });

export async function projectsOf(me) {
  const of = async (organization) =>
    (await account.all(`/organizations/${organization.id}/projects`)).map((one) => ({ ...one, organization }));
  return (await Promise.all(me.memberships.map(of))).flat();
}

async function enter(path, body) {
  const signedIn = await account.send("POST", `/auth/${path}`, body);
  session.token = signedIn.session_token;
  if (signedIn.first_key) keepNewKey(signedIn.first_key);
  const back = sessionStorage.getItem("keyvm.back") ?? "/console/";
  sessionStorage.removeItem("keyvm.back");
  go(back, { replace: true });
}

// Even if the server does not answer, the next person at this browser must not find the session.
export async function signOut() {
  const failure = await account.send("POST", "/auth/logout").catch((error) => error);
  session.token = null;
  sessionStorage.clear();
  go("/console/login");
  if (failure)
    toast(
      notice(
        "warn",
        "This browser is signed out, but the server could not be told. End the session under Account later.",
      ),
    );
}

export function deleteAccount({ email }) {
  const about =
    "Your memberships, keys, connectors and saved logins end for good. Workspaces stay with their projects.";
  confirmByName(email, about, async (confirm_name) => {
    await account.send("DELETE", "/account", undefined, { confirm_name });
    session.token = null;
    go("/console/login");
  });
}

function withProvider({ oidc_name }) {
  async function start() {
    const begun = await account.send("POST", "/auth/oidc/start");
    sessionStorage.setItem("keyvm.oidc", begun.token);
    location.assign(begun.url);
  }
  return oidc_name && button(`Continue with ${oidc_name}`, start);
}

async function login() {
  // If the server is down, the form says so when it is sent.
  const options = await account.get("/auth/options").catch(() => ({}));
  const password = field("Password", "password", {
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  return door(
    "Sign in",
    form([email(), password], "Sign in", ({ email, password }) => enter("login", { email, password })),
    withProvider(options),
    options.signup && faint("New here? ", h("a", { href: "/console/signup" }, "Create an account")),
    faint(
      "On your own machine, ",
      h("code", {}, "keyvm console"),
      " signs you in. The operator can reset a lost password.",
    ),
  );
}

function signupForm(label, invitation, address) {
  const fields = [
    field("Name", "name", { autocomplete: "name", maxlength: 100 }),
    email({ value: address, readonly: Boolean(address) }),
    newPassword("password", "Password"),
  ];
  return form(fields, label, ({ name, email, password }) =>
    enter("signup", { email, password, invitation, display_name: name || null }),
  );
}

async function signup() {
  const options = await account.get("/auth/options");
  const content = options.signup
    ? [signupForm("Create account"), withProvider(options)]
    : notice("warn", "Sign-up is closed on this server. Ask for an invitation.");
  return door("Create an account", content, faint("Have one? ", h("a", { href: "/console/login" }, "Sign in")));
}

async function invitation(token) {
  const invited = await account.send("POST", "/auth/invitation", { token });
  const about = faint(`${invited.email} is invited, with the role ${invited.role}.`);
  const title = `Join ${invited.organization_name}`;
  if (session.token && (await account.get("/me")).user.email === invited.email) {
    async function accept() {
      const joined = await account.send("POST", "/invitations/accept", { token });
      go(`/console/${(await account.all(`/organizations/${joined.id}/projects`))[0].id}/`, { replace: true });
    }
    return door(title, about, form([], "Accept the invitation", accept));
  }
  sessionStorage.removeItem("keyvm.back");
  const options = await account.get("/auth/options");
  return door(
    title,
    about,
    signupForm("Create account and join", token, invited.email),
    withProvider(options),
    button("I have an account", () => signInFirst()),
  );
}

async function link(token) {
  // Someone else's link must not quietly put this browser in their account.
  if (!session.token) return enter("links/redeem", { token });
  const [known, next] = await Promise.all([
    account.get("/me").catch(() => null),
    account.send("POST", "/auth/links/redeem", { token }),
  ]);
  function proceed() {
    session.token = next.session_token;
    sessionStorage.removeItem("keyvm.back");
    go("/console/", { replace: true });
  }
  if (!known || known.user.id === next.user.id) return proceed();
  return door(
    "Change accounts?",
    faint(`You are ${known.user.email}, and this link is for ${next.user.email}.`),
    button("Change", proceed, "primary"),
    h("a", { href: "/console/" }, "Stay"),
  );
}

const reset = async (token) =>
  door(
    "Set a new password",
    form(newPassword("new_password"), "Set it and sign in", ({ new_password }) =>
      enter("password/reset/confirm", { token, new_password }),
    ),
  );

async function oidc() {
  const { code, state, error } = Object.fromEntries(new URLSearchParams(location.search));
  if (error) throw new Error("The provider did not sign you in.");
  await enter("oidc/finish", { code, state, token: sessionStorage.getItem("keyvm.oidc") ?? "missing" });
}

async function connect(token) {
  if (!session.token) return signInFirst();
  const [me, asked] = await Promise.all([account.get("/me"), account.send("POST", "/connections/preview", { token })]);
  const projects = (await projectsOf(me)).filter(({ organization }) => organization.role !== "billing");
  const options = Object.fromEntries(projects.map((one) => [one.id, `${one.organization.name} / ${one.name}`]));
  const answer = async (verb, more) =>
    location.assign((await account.send("POST", `/connections/${verb}`, { token, ...more })).redirect_url);
  const { protocol, host } = new URL(asked.redirect_uri);
  const fields = [
    field("Project", "project_id", { options, value: localStorage.getItem("keyvm.project") }),
    grantFields(me),
  ];
  return door(
    `Connect ${asked.client_name}?`,
    faint(
      "It can open, use and change the project's workspaces, within these limits. Revoke its key to disconnect it.",
    ),
    notice(
      "warn",
      "The client chose this name itself. Go on only if you began this, and trust ",
      h("strong", {}, protocol.startsWith("http") ? host : `${protocol}//${host}`),
      ".",
    ),
    projects.length
      ? form(fields, "Connect", (values) => answer("approve", { project_id: values.project_id, ...grantOf(values) }))
      : notice("bad", "You work in no project."),
    button("Deny", () => answer("deny")),
    faint(`Signed in as ${me.user.email}`),
  );
}

export async function nowhere(me) {
  const found = (values) => account.send("POST", "/organizations", { name: values.name }).then(() => go("/console/"));
  return door(
    "You are in no organization",
    faint(`Ask for an invitation to ${me.user.email}.`),
    (await account.get("/auth/options")).signup &&
      form(field("Or start one", "name", { required: true }), "Create organization", found),
    button("Sign out", signOut),
    !me.user.is_operator && button("Delete your account", () => deleteAccount(me.user), "danger"),
  );
}

export const ENTRANCES = { login, signup, invitation, link, reset, oidc, connect, "save-login": saveLogin };
