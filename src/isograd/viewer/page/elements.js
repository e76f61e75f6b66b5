// Build elements and addresses. A run's text only ever becomes a text node or an attribute's value, never markup.

/** Return an element, such as element("p.note", {title: "Why"}, "text"). Children that are null or false are left out. */
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== null && value !== undefined && value !== false) node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

/** Fill a node anew, but leave in place each child that is as it was, with its focus and whatever is open in it. */
function update(node, ...children) {
  const earlier = [...node.children];
  const wanted = children.flat(Infinity).filter(Boolean).map((child) => {
    const isChart = child.update; // whose data is not in its markup
    const same = isChart ? -1 : earlier.findIndex((old) => old.made === child.outerHTML);
    return same < 0 ? Object.assign(child, { made: child.outerHTML }) : earlier.splice(same, 1)[0];
  });
  for (const child of earlier) child.remove();
  wanted.forEach((child, place) => child === node.children[place] || node.insertBefore(child, node.children[place] ?? null));
}

/** Return what the address says after its #. That decides all that the page shows. */
function here() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function parameters(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));
}

function address(place) {
  return `#${parameters(place)}`;
}

function go(place) {
  location.hash = address(place);
}

/** Return a link. With a `key`, pressing that key follows it. */
function link(text, place, key) {
  return element("a", { href: address(place), "data-key": key, title: key && `Key: ${key}` }, text);
}

function figure(value) {
  if (typeof value !== "number") return asText(value ?? "–");
  if (Number.isInteger(value)) return value.toLocaleString("en");
  return Math.abs(value) < 1e-3 ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

function fact(name, value) {
  return (value ?? "") === "" ? null : element("span.fact", element("span.name", name), " ", figure(value));
}

function note(...children) {
  return element("p.note", ...children);
}

function problems(texts) {
  return texts.map((text) => element("p.problem", { role: "alert" }, text));
}

function field(label, control) {
  return element("label", element("span.name", label), control);
}

/** Return a menu. `choices` are pairs of a value and its text. */
function menu(name, choices, chosen, onchange) {
  const options = choices.map(([value, text]) => element("option", { value, selected: value === chosen && "" }, text));
  return element("select", { name, onchange }, options);
}
