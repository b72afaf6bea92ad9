
// Lists the findings, the commands that fix them, and what was not examined.

const LISTED_FINDINGS = 4;

function card(heading, ...content) {
  return element("section", "card", element("h2", "", ...heading), ...content);
}

/** Makes a list of any length, which the arguments of one call could not hold. */
function listOf(items, contentOf) {
  const list = element("ul");
  for (const item of items) list.append(element("li", "", ...contentOf(item)));
  return list;
}

function findingsCard(kind, isStray, leaves, actions) {
  const count = kind.entries.length;
  const made = card(
    [mark(isStray), counted(count, kind.noun)],
    element("p", "muted", kind.remark),
    listOf(kind.entries.slice(0, LISTED_FINDINGS), ([index, text]) => [
      button("link", () => actions.visit(leaves[index]), element("code", "", shortened(leaves[index].path, 160))),
      shortened(text),
    ]),
  );
  if (count > LISTED_FINDINGS)
    made.append(button("", () => actions.showKind(kind), `Show all ${numbers.format(count)} in the tree`));
  made.classList.toggle("urgent", isStray);
  return made;
}

function fixContent({ purpose, command }) {
  // A line breaks between the words, and not after the dashes of an option.
  const code = element("code", "command");
  for (const word of command.split(/( +)/)) code.append(word.trim() ? element("span", "", word) : word);
  // Where the browser denies the clipboard, the command is left selected for the reader to copy.
  const copy = button("", async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected";
    }
  }, "Copy");
  copy.ariaLive = "polite";
  copy.addEventListener("blur", () => (copy.textContent = "Copy"));
  return [element("div", "purpose", `${purpose}:`, copy), code];
}

function fixesCard({ fixes, obstacle, strays }) {
  const heading = strays.entries.length > 0 ? "How to fix it" : "Suggested commands";
  const made = card([fixes.length > 0 ? heading : "No fix is offered"]);
  if (obstacle) made.append(element("p", "obstacle", obstacle));
  if (fixes.length > 0) made.append(listOf(fixes, fixContent));
  return made;
}

function findingCards(data, leaves, actions) {
  const cards = [];
  if (data.strays.entries.length > 0) cards.push(findingsCard(data.strays, true, leaves, actions));
  else if (data.gaps.length > 0) cards.push(card(["No strays in what was examined"]));
  else cards.push(card([element("span", "mark good", "\u2713"), "No strays"]));
  const unexamined = card(
    ["Not examined"],
    listOf([...data.gaps.map((gap) => `${gap}.`), data.scope], (sentence) => [sentence]),
  );
  // A gap limits the verdict, so it stands next to it.
  if (data.gaps.length > 0) cards.push(unexamined);
  if (data.fixes.length > 0 || data.obstacle) cards.push(fixesCard(data));
  for (const kind of data.otherFindings) {
    if (kind.entries.length > 0) cards.push(findingsCard(kind, false, leaves, actions));
  }
  if (data.gaps.length === 0) cards.push(unexamined);
  return cards;
}
