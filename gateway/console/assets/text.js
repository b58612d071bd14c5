// Show text from users, models and tools so that none of it hides, or reorders what is around it.

import { h } from "./dom.js";

// Prose keeps joiners, variation selectors, direction marks and typographic spaces, which real writing needs.
const COMMANDS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;
// What a person approves keeps nothing that cannot be seen, but for a space and a line break.
const UNSEEN = /(?![ \n])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800\ufffc]/gu;
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"?(:?)|[^\s"{}[\],:]+/g;
const MOST_MARKS = 2000;

const hex = (number) => number.toString(16).toUpperCase().padStart(4, "0");
const codeOf = (character) => `U+${hex(character.codePointAt(0))}`;

export const hasUnseen = (text) => text.search(UNSEEN) >= 0;

/** For a title or an option, which cannot hold elements. */
export const plain = (text) => String(text).replace(COMMANDS, (found) => `[${codeOf(found)}]`);

export const prose = (text) => h("div.prose", { dir: "auto" }, marked(text, COMMANDS));
export const inline = (text) => h("bdi", marked(text, COMMANDS));
export const exact = (text) => h("bdi", { dir: "ltr" }, marked(text, UNSEEN));

/** JSON text in colour. Each string is isolated, so right-to-left letters cannot move the numbers beside it. */
export function json(text, { strict = false } = {}) {
  const parts = split(text, TOKEN, ([token, colon]) => {
    const kind = colon ? "key" : token[0] === '"' ? "string" : "literal";
    return h(`bdi.${kind}`, { dir: "ltr" }, marked(token, strict ? UNSEEN : COMMANDS));
  });
  return h(
    "span.json",
    { dir: "ltr" },
    parts.map((part) => (part.nodeType ? part : marked(part, UNSEEN))),
  );
}

/** The same JSON value, with unseen characters as escapes, for a text box. */
export function editable(text) {
  const unit = (half) => `\\u${hex(half.charCodeAt(0))}`;
  return text.replace(UNSEEN, (found) => found.split("").map(unit).join(""));
}

function marked(text, pattern) {
  let marks = 0;
  return split(String(text), pattern, ([found]) =>
    ++marks > MOST_MARKS ? `[${codeOf(found)}]` : h("span.unseen", { dir: "ltr" }, codeOf(found)),
  );
}

function split(text, pattern, replace) {
  const parts = [];
  let at = 0;
  for (const found of text.matchAll(pattern)) {
    parts.push(text.slice(at, found.index), replace(found));
    at = found.index + found[0].length;
  }
  return [...parts, text.slice(at)];
}
