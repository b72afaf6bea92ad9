"use strict";
// The small pieces that every part of the page is made of. CMake joins the scripts into one, this file first.

const byId = (id) => document.getElementById(id);

/** Makes an element. A string among `children` becomes text, never markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(className, onClick, ...children) {
  const made = element("button", className, ...children);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

/** Makes an element in the hue and the pattern of a device. */
function painted(className, device) {
  const made = element("div", `${className} paint ${device.pattern}`);
  made.style.setProperty("--hue", device.hue);
  return made;
}

/** Makes the sign of a stray, or of another finding. */
function mark(isStray) {
  const made = element("span", isStray ? "mark stray" : "mark", isStray ? "!" : "i");
  made.ariaHidden = "true";
  return made;
}

const numbers = new Intl.NumberFormat("en-US");

function counted(count, noun) {
  return `${numbers.format(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Formats a size as the command does. */
function humanSize(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  let value = bytes / 1024;
  let unit = 0;
  for (; value >= 1023.95; ++unit) value /= 1024;
  // A tie goes to the even digit, where toFixed() would round it up.
  if (value % 1 === 0.25) value -= 0.05;
  return `${value.toFixed(1)} ${"KMGTPE"[unit]}iB`;
}

/** Cuts the middle out of a text, since a key may be megabytes long. */
function shortened(text, length = 300) {
  return text.length <= length ? text : `${text.slice(0, length / 2)}\u2026${text.slice(-length / 2)}`;
}
