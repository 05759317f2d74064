// Talks to `spoolctl web`. The token leaves the address bar at once, so that a view's URL is safe to show and to share.
// It is kept in localStorage, which, unlike a cookie, belongs to this one port.

export function takeToken(isValid) {
  const url = new URL(location);
  if (!url.searchParams.has("token")) return;
  if (isValid) localStorage.setItem("token", url.searchParams.get("token"));
  url.searchParams.delete("token");
  history.replaceState(history.state, "", url);
}

const hasToken = () => localStorage.getItem("token") !== null;

export function request(url, { headers, ...options } = {}) {
  const authorization = hasToken() ? { Authorization: `Bearer ${localStorage.getItem("token")}` } : {};
  return fetch(url, { ...options, headers: { ...authorization, ...headers } });
}

export async function documentOf(response) {
  const text = await response.text();
  if (response.headers.get("Content-Type")?.startsWith("text/html")) return new DOMParser().parseFromString(text, "text/html");
  const plain = document.implementation.createHTMLDocument();
  const problem = Object.assign(plain.createElement("p"), { className: "problem" });
  problem.textContent = `${text}. The terminal of spoolctl web may say more.`;
  plain.body.append(problem);
  return plain;
}
