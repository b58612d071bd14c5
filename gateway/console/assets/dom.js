// Build elements. A string only ever becomes a text node.

/** `h("button.primary", {onclick}, "Save")`. Children may be nested in arrays, and falsy ones are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

/** Make these the children, without touching any that is in place: it keeps its focus and selection. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

const drawn = new WeakMap();

/** Fill an element only if `state` differs from the last time. */
export function redraw(element, state, children) {
  const key = JSON.stringify(state);
  if (drawn.get(element) === key) return element;
  drawn.set(element, key);
  const focusable = () => [...element.querySelectorAll("a, button")];
  const focused = element.contains(document.activeElement) ? focusable().indexOf(document.activeElement) : -1;
  fill(element, children());
  if (focused >= 0) focusable()[focused]?.focus({ preventScroll: true });
  return element;
}

function build(element, classes, rest) {
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}
