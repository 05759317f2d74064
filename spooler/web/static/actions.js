// Asks before an action on a job, carries it out, and says how it went. The dialog lies outside what is refreshed.

import { refreshSoon } from "./refresh.js";
import { documentOf, request } from "./requests.js";

const dialog = document.getElementById("dialog");
const toast = document.getElementById("toast");
const NO_ANSWER = "No answer from spoolctl web.";
let toastTimer;

function say(text, isBad = false) {
  toast.textContent = text;
  toast.className = isBad ? "shown bad" : "shown";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.className = ""), 5000 + 40 * text.length);
}

async function send(url, method, ifLost) {
  try {
    const response = await request(url, { method });
    const { body } = await documentOf(response);
    return { ok: response.ok, body, text: (body.querySelector("h1") ?? body).textContent.trim() };
  } catch {
    return { ok: false, text: ifLost };
  }
}

export async function ask(url) {
  const { ok, body, text } = await send(url, "GET", NO_ANSWER);
  if (dialog.open) return;
  if (!ok) return say(text, true);
  dialog.replaceChildren(...body.childNodes);
  dialog.showModal();
}

dialog.addEventListener("click", ({ target }) => target.closest("[data-close]") && dialog.close());

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const url = `${form.getAttribute("action")}?${new URLSearchParams(new FormData(form))}`;
  const { ok, text } = await send(url, "POST", `${NO_ANSWER} It may have been carried out all the same.`);
  form.ariaBusy = null;
  const isStillAsked = dialog.open && form.isConnected;
  if (isStillAsked && !ok) form.querySelector(".answer").textContent = text;
  else say(text, !ok);
  if (isStillAsked && ok) dialog.close();
  refreshSoon();
});

/** A plain link would not carry the token. */
export async function download(url) {
  const response = await request(url).catch(() => null);
  if (!response?.ok) return say(response ? (await documentOf(response)).body.textContent : NO_ANSWER, true);
  const link = document.createElement("a");
  link.download = response.headers.get("Content-Disposition").match(/filename="(.*)"/)[1];
  link.href = URL.createObjectURL(await response.blob());
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
