// Every page works without this. It adds the theme switch, copying, confirmations and updates in place.
"use strict";

const REFRESH_MS = 3000;
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  if (root.dataset.theme === system) localStorage.removeItem("theme");
  else localStorage.theme = root.dataset.theme;
}

async function copy(button) {
  await navigator.clipboard.writeText(button.dataset.copy);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function reveal(part) {
  for (const each of part.querySelectorAll(navigator.clipboard ? "#theme, [data-copy]" : "#theme")) each.hidden = false;
}

// A part that is in use stays as it is, so that no row moves away under a pointer or a key.
function isInUse(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  return isSelected || part.querySelector(":focus-visible, button:hover, details[open]");
}

function refresh() {
  const parts = document.querySelectorAll("[data-live]");
  if (!document.querySelector("main [data-live]")) return;
  if (document.hidden) return void setTimeout(refresh, REFRESH_MS);
  const request = new XMLHttpRequest();
  request.open("GET", location.href);
  request.responseType = "document";
  request.onloadend = () => {
    document.getElementById("stale").hidden = request.status === 200;
    for (const part of request.status === 200 ? parts : []) {
      const fresh = request.response.getElementById(part.id);
      if (!fresh || isInUse(part)) continue;
      reveal(fresh);
      if (!fresh.isEqualNode(part)) part.replaceWith(fresh);
    }
    setTimeout(refresh, REFRESH_MS);
  };
  request.send();
}

addEventListener("DOMContentLoaded", () => {
  reveal(document);
  setTimeout(refresh, REFRESH_MS);
});

addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

addEventListener("click", ({ target }) => {
  if (target.closest("#theme")) switchTheme();
  if (target.matches("[data-copy]")) copy(target);
});
