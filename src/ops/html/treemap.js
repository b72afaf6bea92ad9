
// Draws the treemap. Parts that would be too small to see are drawn together, so the number of elements
// depends on the size of the window and not on the number of tensors.

const MIN_CELL_AREA = 90;
const HEADING_HEIGHT = 18;
const MARK_SIZE = 16;

/**
 * Divides `box` among `parts`, which are sorted by falling `bytes`, and returns a box for each. This is the
 * squarified layout of Bruls, Huizing and van Wijk.
 */
function squarify(parts, box) {
  let { x, y, width, height } = box;
  const scale = (width * height) / parts.reduce((sum, part) => sum + part.bytes, 0);
  const areas = parts.map((part) => part.bytes * scale);
  const boxes = [];
  for (let start = 0, end = 0; start < areas.length; start = end) {
    const isColumn = width >= height;
    const side = Math.max(isColumn ? height : width, 1e-9);
    const worstRatio = (sum, smallest) =>
      Math.max((side * side * areas[start]) / (sum * sum), (sum * sum) / (side * side * smallest));
    let sum = areas[end++];
    while (end < areas.length && worstRatio(sum + areas[end], areas[end]) <= worstRatio(sum, areas[end - 1]))
      sum += areas[end++];
    const thickness = Math.min(sum / side, isColumn ? width : height);
    let along = isColumn ? y : x;
    for (const area of areas.slice(start, end)) {
      const length = (side * area) / sum;
      boxes.push(
        isColumn ? { x, y: along, width: thickness, height: length } : { x: along, y, width: length, height: thickness },
      );
      along += length;
    }
    if (isColumn) [x, width] = [x + thickness, width - thickness];
    else [y, height] = [y + thickness, height - thickness];
  }
  return boxes;
}

const largestFirst = (a, b) => b.bytes - a.bytes;
const isWeightlessFinding = (node) => node.bytes === 0 && node.isFlagged;

function inset(box, top, rest) {
  return { x: box.x + rest, y: box.y + top, width: box.width - 2 * rest, height: box.height - top - rest };
}

/** Puts an element on whole pixels, and leaves a gap of one to its neighbours. */
function place(made, { x, y, width, height }) {
  const [left, top] = [Math.round(x), Math.round(y)];
  made.style.left = `${left}px`;
  made.style.top = `${top}px`;
  made.style.width = `${Math.max(1, Math.round(x + width) - left - 1)}px`;
  made.style.height = `${Math.max(1, Math.round(y + height) - top - 1)}px`;
  return made;
}

class Treemap {
  /** `actions` has the functions select(node), zoom(node) and describe(node). */
  constructor(container, actions) {
    this.container = container;
    this.cursor = element("div", "cursor");
    this.nodeOf = new WeakMap();
    this.boxOf = new Map();
    container.addEventListener("pointerover", (event) => actions.describe(this.targetOf(event)));
    container.addEventListener("pointerleave", () => actions.describe(null));
    container.addEventListener("click", (event) => {
      const target = this.targetOf(event);
      if (target?.children) actions.zoom(target);
      if (target) actions.select(target);
    });
  }

  targetOf(event) {
    return this.nodeOf.get(event.target.closest("#map > *"));
  }

  draw(group) {
    const { clientWidth: width, clientHeight: height } = this.container;
    this.bounds = { x: 0, y: 0, width, height };
    this.boxOf.clear();
    this.drawn = document.createDocumentFragment();
    this.flagged = [];
    if (group.bytes === 0) {
      this.drawn.append(element("p", "muted", "There are no bytes to draw."));
    } else if (width > 0 && height > 0) {
      // Findings that have no bytes stand in a margin, so that they do not seem to be in another part.
      const margin = group.children.some(isWeightlessFinding) ? MARK_SIZE + 8 : 0;
      const placeInMargin = (i) => ({ x: width - margin + 2, y: i * margin, width: margin, height: margin });
      this.drawChildren(group, { ...this.bounds, width: width - margin }, placeInMargin);
      this.drawMarks();
    }
    this.container.replaceChildren(this.drawn, this.cursor);
  }

  /** Outlines the node, or else the nearest group above it that is drawn. */
  point(node) {
    const box = node?.lineage.map((each) => this.boxOf.get(each)).findLast(Boolean);
    this.cursor.hidden = !box;
    if (box) place(this.cursor, { ...box, width: Math.max(box.width, 7), height: Math.max(box.height, 7) });
  }

  add(made, node, box) {
    this.nodeOf.set(made, node);
    this.drawn.append(place(made, box));
  }

  /** `placeOf(i)` returns the box for the mark of the i-th child that has a finding but no bytes. */
  drawChildren(group, box, placeOf) {
    const minBytes = (MIN_CELL_AREA * group.bytes) / (box.width * box.height);
    const parts = [];
    const small = [];
    for (const child of group.children) (child.bytes >= minBytes ? parts : small).push(child);
    const rest = { bytes: small.reduce((sum, child) => sum + child.bytes, 0) };
    if (rest.bytes > 0) parts.push(rest);
    squarify(parts.sort(largestFirst), box).forEach((inner, i) => {
      if (parts[i] === rest) rest.box = inner;
      else this.drawNode(parts[i], inner);
    });
    if (rest.box) this.drawTogether(small, small.length === 1 ? small[0] : group, rest.box);
    for (const child of small.filter((node) => node.bytes > 0)) this.note(child, rest.box);
    small.filter(isWeightlessFinding).forEach((child, i) => this.note(child, placeOf(i)));
  }

  /** Records the place of a node whose own children are not drawn. */
  note(node, box) {
    this.boxOf.set(node, box);
    if (node.isFlagged) this.flagged.push([node, box]);
  }

  drawNode(node, box) {
    const { width, height } = box;
    if (node.children && width >= 96 && height >= 84) {
      const frame = element("div", "frame", element("span", "name", node.label));
      if (width >= 76 + 8 * node.label.length) frame.append(element("span", "muted", humanSize(node.bytes)));
      this.add(frame, node, box);
      this.boxOf.set(node, box);
      this.drawChildren(node, inset(box, HEADING_HEIGHT, 3), () => ({ ...box, height: HEADING_HEIGHT }));
    } else {
      this.drawTogether([node], node, box);
      this.note(node, box);
    }
  }

  /** Draws `nodes` as one cell for each device. A click on one leads to `target`. */
  drawTogether(nodes, target, box) {
    const totals = new Map();
    for (const node of nodes) addShares(totals, node);
    const parts = Array.from(totals, ([device, bytes]) => ({ device, bytes })).filter((part) => part.bytes > 0);
    const name = nodes.length === 1 ? nodes[0].label : counted(nodes.length, "small part");
    const isMatch = nodes.some((node) => node.isMatch);
    squarify(parts.sort(largestFirst), box).forEach((inner, i) => {
      if (Math.min(inner.width, inner.height) < 1) return;
      const cell = painted("cell", parts[i].device);
      cell.classList.toggle("dimmed", !isMatch);
      cell.classList.toggle("stray", !target.children && target.strays > 0);
      if (inner.width >= 12 + 8 * Math.min(nodes[0].name.length, 4) && inner.height >= 22) {
        cell.classList.add("labelled");
        const fits = (text) => inner.width >= 11 + 7 * text.length;
        const facts = [humanSize(parts[i].bytes), parts[i].device.label].filter(fits);
        cell.append(element("span", "name", nodes.length > 1 || fits(`${name} `) ? name : nodes[0].name));
        for (const fact of facts.slice(0, (inner.height - 22) / 16)) cell.append(element("span", "", fact));
      }
      this.add(cell, target, inner);
    });
  }

  /** Marks the findings at a fixed size, however few bytes they have. Where marks would overlap, a stray's wins. */
  drawMarks() {
    const taken = new Set();
    const clamp = (value, limit) => Math.max(2, Math.min(value, limit - MARK_SIZE - 2));
    const corner = (start, length) => start + length - Math.min(MARK_SIZE + 5, (length + MARK_SIZE) / 2);
    const marks = [];
    for (const [node, box] of this.flagged.sort(([a], [b]) => b.strays - a.strays)) {
      const x = clamp(corner(box.x, box.width), this.bounds.width);
      const y = clamp(corner(box.y, box.height), this.bounds.height);
      const square = `${Math.floor(x / MARK_SIZE)} ${Math.floor(y / MARK_SIZE)}`;
      if (!taken.has(square)) marks.push([node, { x, y, width: MARK_SIZE + 1, height: MARK_SIZE + 1 }]);
      taken.add(square);
    }
    for (const [node, box] of marks.reverse()) this.add(mark(node.strays > 0), node.firstFlagged, box);
  }
}
