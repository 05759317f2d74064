// Starts the page, and handles its links, filters, keys and tooltips.

import { ask, download } from "./actions.js";
import { drawCharts, fetchPlotlyAhead, highlight } from "./charts.js";
import { isOpen, openView, startRefreshing } from "./refresh.js";
import { takeToken } from "./requests.js";

const page = document.getElementById("page");
const tip = document.getElementById("tip");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const TYPING_PAUSE = 300;
let typingTimer;

async function go(url, { replaces = false } = {}) {
  clearTimeout(typingTimer);
  const isOtherView = url.pathname !== location.pathname;
  history.replaceState({ scrollY }, "");
  history[replaces || url.href === location.href ? "replaceState" : "pushState"](null, "", url);
  await openView();
  if (isOtherView) {
    scrollTo(0, 0);
    document.getElementById("main").focus({ preventScroll: true });
  }
  document.getElementById(url.hash.slice(1))?.scrollIntoView();
}

function filter(form, options) {
  const url = new URL(form.getAttribute("action"), location);
  url.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  if (url.search !== location.search) go(url, options);
}

function switchTheme() {
  const root = document.documentElement;
  const system = prefersDark.matches ? "dark" : "light";
  const theme = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
  if (theme === system) localStorage.removeItem("theme");
  else localStorage.setItem("theme", theme);
  root.style.colorScheme = localStorage.getItem("theme") ?? "";
  drawCharts(page);
}

function moveAmongRows(step) {
  const links = [...page.querySelectorAll(".row-link")];
  const at = links.indexOf(document.activeElement.closest("tr")?.querySelector(".row-link"));
  links[Math.max(0, at + step)]?.focus();
}

/** Shows a bar's words beside it, and picks out the curve of a table's row. */
function pointAt({ target, clientX }) {
  const curve = target.closest?.("[data-curve]");
  highlight(curve ? Number(curve.dataset.curve) : null);
  const bar = target.closest?.(".bar");
  tip.hidden = !bar;
  if (!bar) return;
  tip.textContent = bar.ariaLabel;
  const { left, bottom } = bar.getBoundingClientRect();
  tip.style.left = `${Math.max(8, Math.min(clientX ?? left, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${bottom + 6}px`;
}

page.addEventListener("click", (event) => {
  const { target } = event;
  const link = target.closest("a[href^='/']");
  tip.hidden = true;
  if (target.closest("#theme")) switchTheme();
  else if (target.closest("[data-ask]")) ask(target.closest("[data-ask]").dataset.ask);
  else if (link?.hasAttribute("download")) {
    event.preventDefault();
    download(link.href);
  } else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    if (link.closest("form")) link.blur(); // or its form would count as being edited, and keep its values
    go(new URL(link.href));
  }
});

page.addEventListener("submit", (event) => {
  if (event.target.hasAttribute("data-plain")) return;
  event.preventDefault();
  filter(event.target);
});
page.addEventListener("change", ({ target }) => target.form?.matches("[action]") && filter(target.form));
page.addEventListener("input", ({ target }) => {
  clearTimeout(typingTimer);
  if (target.type === "search") typingTimer = setTimeout(() => filter(target.form, { replaces: true }), TYPING_PAUSE);
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape") tip.hidden = true;
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest?.("input, select, dialog")) return;
  const search = async () => {
    if (location.pathname !== "/jobs") await go(new URL("/jobs", location));
    document.getElementById("search")?.focus();
  };
  const view = () => document.getElementById(`nav-${event.key}`)?.click();
  const action = { 1: view, 2: view, 3: view, "/": search, j: () => moveAmongRows(1), k: () => moveAmongRows(-1) }[event.key];
  if (action) event.preventDefault();
  action?.();
});

addEventListener("popstate", async ({ state }) => {
  if (isOpen()) return; // only the fragment has changed
  if (document.activeElement.closest("form")) document.activeElement.blur();
  await openView();
  if (state) scrollTo(0, state.scrollY);
});
for (const type of ["pointerover", "focusin"]) addEventListener(type, pointAt);
prefersDark.addEventListener("change", () => drawCharts(page));

const isLocked = page.hasAttribute("data-locked");
takeToken(!isLocked);
startRefreshing(!isLocked);
fetchPlotlyAhead();
