// Keeps the page and each of its parts up to date. A part is an element with a URL of its own in `data-part`.
//
// Each is fetched again `data-every` seconds after its last answer, or later if that was slow. Nothing is fetched while
// the tab is hidden, and less while nobody touches the page.

import { drawCharts } from "./charts.js";
import { keepingLogPlace, urlForLog } from "./log.js";
import { morph, morphChildren } from "./morph.js";
import { documentOf, request } from "./requests.js";

const USUAL_SECONDS = 2;
const TIMES_ITS_COST = 4;
const UNATTENDED_AFTER = 600_000;
const WHILE_UNATTENDED = 10_000;
const PATIENCE = 90_000;

const page = document.getElementById("page");
const states = new WeakMap();
let touchedAt = Date.now();
let answeredAt = new Date();

const viewUrl = () => location.pathname + location.search;
const sourceOf = (region) => (region === page ? viewUrl() : region.dataset.part);
const parts = () => [...page.querySelectorAll("[data-part]")];

function stateOf(region) {
  if (!states.has(region)) states.set(region, { due: 0 });
  return states.get(region);
}

/** Starts to refresh. `isShown` is whether the server has already put this view into the page. */
export function startRefreshing(isShown) {
  if (isShown) Object.assign(stateOf(page), { source: viewUrl(), due: Date.now() + 1000 });
  for (const type of ["pointermove", "keydown", "wheel"]) addEventListener(type, () => (touchedAt = Date.now()), { passive: true });
  document.addEventListener("visibilitychange", () => refreshSoon());
  setInterval(refreshWhatIsDue, 250);
  drawCharts(page);
  refreshWhatIsDue();
}

export function refreshSoon() {
  for (const region of [page, ...parts()]) stateOf(region).due = 0;
  refreshWhatIsDue();
}

export const isOpen = () => stateOf(page).source === viewUrl();

/** Shows the view of the present URL, and each of its parts as if it had just been opened. */
export async function openView() {
  document.body.classList.add("loading");
  await refresh(page, true);
  document.body.classList.remove("loading");
}

function refreshWhatIsDue() {
  if (document.hidden) return;
  for (const region of [page, ...parts()]) {
    const state = stateOf(region);
    const isNew = region !== page && state.source !== sourceOf(region);
    const hasChanged = state.version !== region.dataset.version;
    if (isNew || (!state.underWay && (hasChanged || Date.now() >= state.due))) refresh(region, isNew);
  }
}

async function refresh(region, isNew) {
  const state = stateOf(region);
  const began = Date.now();
  let cost = 0;
  state.underWay?.abort();
  const underWay = new AbortController();
  Object.assign(state, { underWay, source: sourceOf(region), version: region.dataset.version });
  if (isNew) Object.assign(state, { tag: null, isShown: false });
  const url = (!isNew && urlForLog(region)) || state.source;
  try {
    const signal = AbortSignal.any([underWay.signal, AbortSignal.timeout(PATIENCE)]);
    const response = await request(url, { signal, headers: state.tag ? { "If-None-Match": state.tag } : {} });
    const fetched = response.status === 304 ? null : await documentOf(response);
    if (underWay.signal.aborted) return;
    cost = Date.now() - began;
    sayIfLost(false);
    const hasReaderMoved = !isNew && url !== (urlForLog(region) || state.source);
    if (fetched && !hasReaderMoved) {
      const keepsContent = response.status === 503 && state.isShown !== false;
      Object.assign(state, { tag: response.ok ? response.headers.get("ETag") : null, isShown: true });
      show(region, fetched, keepsContent, isNew);
      if (region === page && isNew) for (const part of parts()) stateOf(part).source = null;
      queueMicrotask(refreshWhatIsDue);
      drawCharts(region).catch(() => (state.tag = null)); // nothing waits for Plotly, and the next answer tries again
    }
  } catch (error) {
    if (underWay.signal.aborted) return;
    if (error.name !== "TypeError" && error.name !== "TimeoutError") throw error;
    sayIfLost(true);
  } finally {
    if (state.underWay === underWay) Object.assign(state, { underWay: null, due: Date.now() + pause(region, cost) });
  }
}

function pause(region, cost) {
  const isTroubled = page.querySelector("#outage .banner") || document.body.classList.contains("lost");
  const usual = 1000 * (isTroubled ? USUAL_SECONDS : (region.dataset.every ?? USUAL_SECONDS));
  const least = Date.now() - touchedAt > UNATTENDED_AFTER ? WHILE_UNATTENDED : 0;
  return Math.max(usual, least, Math.min(60_000, TIMES_ITS_COST * cost));
}

/** With `keepsContent`, the daemon is down and the view has nothing new, so only the word on that changes. */
function show(region, fetched, keepsContent, isNew) {
  const focused = document.activeElement;
  const wanted = fetched.getElementById("page");
  if (region !== page) {
    if (!keepsContent && !wanted) keepingLogPlace(region, isNew, () => morphChildren(region, fetched.body));
  } else if (keepsContent && page.querySelector("#outage")) {
    morph(page.querySelector("#outage"), wanted.querySelector("#outage"));
    page.classList.add("stale");
  } else if (wanted) {
    morph(page, wanted);
    document.title = fetched.title;
  } else {
    morphChildren(page.querySelector("main"), fetched.body);
  }
  if (isNew) for (const form of region.querySelectorAll("form")) if (!form.contains(focused)) form.reset();
  if (focused !== document.activeElement) {
    (focused.isConnected ? focused : document.getElementById(focused.id))?.focus({ preventScroll: true });
  }
}

function sayIfLost(isLost) {
  if (!isLost) answeredAt = new Date();
  document.body.classList.toggle("lost", isLost);
  document.getElementById("lost").hidden = !isLost;
  if (isLost) document.getElementById("lost-at").textContent = answeredAt.toLocaleString();
}
