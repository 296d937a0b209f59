// Building and updating the page. Text only ever becomes text nodes and attribute values.

const SVG = new Set(["svg", "g", "line", "path", "circle", "text", "title"]);

export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = SVG.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key === "style") {
      for (const property of Object.entries(value)) element.style.setProperty(...property);
    } else if (value != null && value !== false) {
      element.setAttribute(key, value);
    }
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// Changes only what differs, so that focus, selections and scroll positions survive a refresh.
export function patch(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, place) => {
    const old = shown.childNodes[place];
    if (!old) shown.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.nodeType === Node.TEXT_NODE) patchText(old, child.data);
    else if (!old.isEqualNode(child)) patchElement(old, child);
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

function patchText(old, text) {
  if (!text.startsWith(old.data)) old.data = text;
  else if (text.length > old.length) old.appendData(text.slice(old.length));
}

function patchElement(old, wanted) {
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (name === "style") old.style.cssText = wanted.style.cssText;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old.nodeName === "INPUT" && old !== document.activeElement) old.value = wanted.value;
  patch(old, wanted);
}
