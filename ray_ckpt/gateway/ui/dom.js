// Helpers that build the page. Every string becomes a text node, and none is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Writing the same text again would clear what the reader has selected.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

// The choice is kept for as long as it is among the names.
export function setOptions(select, names) {
  const shown = [...select.options].map((option) => option.value);
  if (shown.join("\n") === names.join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name)));
  if (names.includes(chosen)) select.value = chosen;
}

// Makes a change, and scrolls to the new end unless the reader has scrolled up.
export function followingTheEnd(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

export function showSize(bytes) {
  return bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

export const labelOf = (name, replica) => (replica ? `${name} on ${replica}` : name);
