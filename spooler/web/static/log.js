// Makes a log follow its end, unless the reader has scrolled up, selected some of it, or turned to an earlier page.

const logIn = (region) => (region.hasAttribute("data-part") ? region.querySelector("[role=log]") : null);

function isFollowing(log) {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.containsNode(log, true);
  return log.hasAttribute("data-at-end") && !hasSelection && log.scrollHeight - log.scrollTop - log.clientHeight < 8;
}

/** Returns the URL that keeps the lines which are being read, or null if this part has no such log. */
export function urlForLog(region) {
  const log = logIn(region);
  return log && !isFollowing(log) ? log.dataset.sameLines : null;
}

export function keepingLogPlace(region, isNew, change) {
  const before = logIn(region);
  const wasFollowing = !before || isFollowing(before);
  change();
  const log = logIn(region);
  if (log && isNew) log.scrollTop = log.hasAttribute("data-opens-at-top") ? 0 : log.scrollHeight;
  else if (log && wasFollowing) log.scrollTop = log.scrollHeight;
}
