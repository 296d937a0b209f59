// Building and updating the page. Text only ever becomes text nodes and attribute values.

export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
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

const keyOf = (node) => node?.dataset?.key;

// Changes only what differs, so that focus, selections and scroll positions survive a refresh.
// An element with a `data-key` is never reused for another key, so focus cannot pass to another job.
export function patch(shown, wanted) {
  const children = [...wanted.childNodes];
  const keyed = new Map([...shown.children].filter(keyOf).map((each) => [keyOf(each), each]));
  children.forEach((child, place) => {
    const match = keyed.get(keyOf(child));
    keyed.delete(keyOf(child));
    if (keyOf(child)) moveTo(shown, place, match ?? child);
    const old = shown.childNodes[place];
    if (!old) shown.append(child);
    else if (old === child) return;
    else if (old.nodeName !== child.nodeName || keyOf(old) !== keyOf(child)) old.replaceWith(child);
    else if (old.nodeType === Node.TEXT_NODE) patchText(old, child.data);
    else if (!old.hasAttribute("data-frozen")) patchElement(old, child);
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

// An element loses focus when it is moved, so for the one that has it the others make way.
function moveTo(parent, place, element) {
  if (element.parentNode === parent && element.contains(document.activeElement)) {
    while (parent.childNodes[place] !== element) parent.childNodes[place].remove();
  } else if (parent.childNodes[place] !== element) {
    parent.insertBefore(element, parent.childNodes[place] ?? null);
  }
}

function patchText(old, text) {
  if (!text.startsWith(old.data)) old.data = text;
  else if (text.length > old.length) old.appendData(text.slice(old.length));
}

function patchElement(old, wanted) {
  if (old.takeOver) {
    old.setAttribute("aria-label", wanted.getAttribute("aria-label"));
    return old.takeOver(wanted);
  }
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (name === "style") old.style.cssText = wanted.style.cssText;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old.nodeName === "INPUT" && old !== document.activeElement) old.value = wanted.value;
  if (old.type === "checkbox") old.checked = wanted.checked;
  patch(old, wanted);
}
