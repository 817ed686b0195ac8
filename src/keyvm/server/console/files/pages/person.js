// The signed-in person's own page.
import { account } from "../api.js";
import { h, when } from "../dom.js";
import { ask, field, show } from "../forms.js";
import { button, card, faint, heading, section, select, snippet, toast } from "../parts.js";
import { go } from "../routing.js";
import { listing } from "../tables.js";
import { deleteAccount, newPassword, signOut } from "./entrances.js";

const nameField = () => field("Name", "name", { required: true, maxlength: 100 });

export function newProject({ organization, organizationPath }) {
  const create = async ({ name }) =>
    go(`/console/${(await account.send("POST", `${organizationPath}/projects`, { name })).id}/`);
  ask(`A new project in ${organization.name}`, nameField(), "Create", create);
}

async function newOrganization({ name }) {
  const { id } = await account.send("POST", "/organizations", { name });
  go(`/console/${(await account.all(`/organizations/${id}/projects`))[0].id}/`);
}

function setTheme(theme) {
  localStorage.setItem("keyvm.theme", theme);
  document.documentElement.dataset.theme = theme;
}

async function showSignInLink() {
  const { url } = await account.send("POST", "/auth/links");
  show(
    "Sign in on the command line",
    faint("Run this:"),
    snippet(`KEYVM_API_URL=${location.origin} keyvm auth login`),
    faint("Then paste this link. It works once, within five minutes."),
    snippet(url),
  );
}

function rename({ display_name }) {
  const name = field("Name", "display_name", { maxlength: 100, value: display_name });
  ask("Your name", name, "Save", async (values) => {
    await account.send("PATCH", "/account", { display_name: values.display_name || null });
    go(location.pathname, { replace: true });
  });
}

export async function accountPage({ me: { user }, signal }) {
  const sessions = await listing({
    load: () => account.get("/auth/sessions"),
    columns: {
      "Signed in": (one) => when(one.created_at),
      Expires: (one) => when(one.expires_at),
      Actions: (one) =>
        one.current
          ? "This one"
          : button("End it", () => account.send("DELETE", `/auth/sessions/${one.id}`).then(sessions.reload), "danger"),
    },
    live: signal,
  });
  async function changePassword({ current_password, new_password }) {
    user = (await account.send("POST", "/auth/password/change", { current_password, new_password })).user;
    toast("Saved. Your other sessions have ended.");
    await sessions.reload();
  }
  const passwords = () => [
    user.sign_in === "password" &&
      field("Current password", "current_password", {
        type: "password",
        required: true,
        autocomplete: "current-password",
      }),
    newPassword("new_password"),
  ];
  const mayFound = user.is_operator || (await account.get("/auth/options")).signup;
  const themes = { system: "As the system", light: "Light", dark: "Dark" };
  return [
    heading("Account", [user.display_name, user.email].filter(Boolean).join(", "), button("Sign out", signOut)),
    card(
      "Settings",
      h("label.row", {}, "Theme", select("Theme", themes, document.documentElement.dataset.theme, setTheme)),
      h(
        ".row",
        {},
        button("Change your name", () => rename(user)),
        user.sign_in !== "oidc" &&
          button("Set a password", () => ask("Set a password", passwords(), "Save", changePassword)),
        button("Sign in on the command line", showSignInLink),
        mayFound && button("New organization", () => ask("A new organization", nameField(), "Create", newOrganization)),
        !user.is_operator && button("Delete your account", () => deleteAccount(user), "danger"),
      ),
    ),
    section("Sessions"),
    sessions,
  ];
}
