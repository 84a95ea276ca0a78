// Builds and updates the page's nodes. A string always becomes a text node, and is never parsed as HTML.

export const $ = (id) => document.getElementById(id);

/** A child that is false, null, undefined or empty is left out. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

/** `tone` is "good", "warning", "bad" or "". */
export const badge = (text, tone) => element("span", `badge ${tone}`, text);

export function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** `update` matches a node with the old one that has the same key, wherever that is. */
export const keyed = (key, node) => withAttributes(node, { "data-key": key });

export const keyOf = (node) => node.getAttribute?.("data-key") ?? null;

/** Makes the children of `parent` look like `nodes`. What is unchanged stays, with its selection and focus. */
export function update(parent, nodes) {
  const keys = new Set(nodes.map(keyOf));
  const byKey = new Map();
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) === null) continue;
    if (keys.has(keyOf(old))) byKey.set(keyOf(old), old);
    else old.remove();
  }
  let next = parent.firstChild;
  for (const node of nodes) {
    const isAlike = next?.nodeName === node.nodeName && keyOf(next) === keyOf(node);
    const old = isAlike ? next : byKey.get(keyOf(node));
    byKey.delete(keyOf(node));
    if (isAlike) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
    if (old) copyInto(old, node);
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

function copyInto(old, node) {
  if (old.isEqualNode(node)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    // The content security policy allows no style attribute, but does allow the style object.
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  update(old, [...node.childNodes]);
}

export const setText = (node, text) => update(node, text ? [new Text(text)] : []);

/** Fills a list of choices, which is shown only if there are several. */
export function offer(select, names) {
  update(select, names.map((name) => keyed(name, new Option(name, name))));
  select.hidden = names.length < 2;
}
