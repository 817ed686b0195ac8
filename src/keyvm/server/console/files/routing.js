// Going from page to page without loading the console again.

export function go(path, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", path);
  dispatchEvent(new Event("popstate"));
}

// Signs in first, and then comes back here.
export function signInFirst(back = location.pathname + location.search + location.hash) {
  sessionStorage.setItem("keyvm.back", back);
  go("/console/login", { replace: true });
}

addEventListener("click", (event) => {
  const link = event.target.closest?.("a[href^='/console/']");
  if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
    event.preventDefault();
    go(link.getAttribute("href"));
  }
});
