// Changes a live element into a newly rendered one by touching only what differs, so that scroll, focus and selection
// stay. Elements with the same id are the same element; others are matched in order.

export function morph(live, wanted) {
  for (const { name } of [...live.attributes]) if (!wanted.hasAttribute(name)) live.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  const isFilledByOthers = live.matches("[data-part], [data-chart]");
  if (!isFilledByOthers) morphChildren(live, wanted);
}

export function morphChildren(live, wanted) {
  const idOf = (node) => node.getAttribute?.("id") ?? "";
  const kindOf = (node) => `${node.nodeName} ${idOf(node)}`;
  const unmatched = new Map();
  for (const node of [...live.childNodes].reverse()) {
    if (!unmatched.has(kindOf(node))) unmatched.set(kindOf(node), []);
    unmatched.get(kindOf(node)).push(node);
  }
  const pairs = [...wanted.childNodes].map((node) => [unmatched.get(kindOf(node))?.pop(), node]);
  for (const nodes of unmatched.values()) for (const node of nodes) node.remove();

  let next = live.firstChild;
  for (const [kept, node] of pairs) {
    // Text gives way to an element, or a row that comes or goes would move all the rows after it.
    if (kept?.nodeType === Node.ELEMENT_NODE) {
      while (next !== kept && next.nodeType === Node.TEXT_NODE) next = next.nextSibling;
    }
    if (kept && kept === next) next = next.nextSibling;
    else live.insertBefore(kept ?? node, next);
    if (kept?.nodeType === Node.ELEMENT_NODE) morph(kept, node);
    else if (kept && kept.data !== node.data) kept.data = node.data;
  }
}
