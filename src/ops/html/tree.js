
// Shows the tree, with the keys of the WAI-ARIA tree pattern. Only the rows in view are elements.

const ROW_HEIGHT = 26;

/** Groups start open as long as that makes no more rows than this. */
const OPEN_ROWS = 48;

class Tree {
  /** `actions` has the functions select(node), zoom(node) and zoomOut(). */
  constructor(container, root, actions) {
    Object.assign(this, { container, root, actions, rows: [], selected: null });
    this.surface = container.firstElementChild;
    container.addEventListener("scroll", () => this.draw());
    container.addEventListener("keydown", (event) => {
      if (!event.altKey && !event.ctrlKey && !event.metaKey && this.press(event.key)) event.preventDefault();
    });
    container.addEventListener("focus", () => {
      if (container.matches(":focus-visible") && !this.rows.includes(this.selected)) this.moveTo(0);
    });
    container.addEventListener("click", (event) => {
      const node = this.rows[event.target.closest(".row")?.dataset.index];
      if (!node) return;
      this.setOpen(node, !node.isOpen);
      actions.select(node);
    });
  }

  /** Opens every group that a search has kept. Without a search, it opens a screenful, level by level. */
  reset(isFiltered) {
    let count = this.root.children.length;
    for (let level = this.root.children; level.length > 0; ) {
      const groups = level.filter((node) => node.children);
      level = groups.flatMap((group) => group.children);
      count += level.length;
      for (const group of groups) {
        const isOnlyChild = group.parent.children.length === 1;
        group.isOpen = isFiltered || isOnlyChild || count <= OPEN_ROWS;
      }
    }
    this.container.scrollTop = 0;
    this.list();
  }

  list() {
    this.rows = [];
    const add = (group) => {
      for (const node of group.children) {
        if (node.isMatch) this.rows.push(node);
        if (node.isMatch && node.isOpen) add(node);
      }
    };
    add(this.root);
    this.surface.style.height = `${this.rows.length * ROW_HEIGHT}px`;
    this.draw();
  }

  setOpen(node, isOpen) {
    if (!node.children) return;
    node.isOpen = isOpen;
    this.list();
  }

  /** Selects a node, opens the groups above it and scrolls to it. */
  reveal(node) {
    this.selected = node;
    const closed = node.lineage.slice(1, -1).filter((group) => !group.isOpen);
    for (const group of closed) group.isOpen = true;
    if (closed.length > 0) this.list();
    const top = this.rows.indexOf(node) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.container;
    this.container.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW_HEIGHT - clientHeight));
    this.draw();
  }

  moveTo(index) {
    const node = this.rows[Math.max(0, Math.min(index, this.rows.length - 1))];
    if (node) this.actions.select(node);
  }

  /** Returns false for a key that the tree does not use. */
  press(key) {
    const index = this.rows.indexOf(this.selected);
    const node = this.rows[index];
    const page = Math.floor(this.container.clientHeight / ROW_HEIGHT);
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    if (key in steps) {
      this.moveTo(index + steps[key]);
    } else if (key === "Escape") {
      this.actions.zoomOut();
    } else if (key === "ArrowRight" && node) {
      if (node.isOpen) this.moveTo(index + 1);
      else this.setOpen(node, true);
    } else if (key === "ArrowLeft" && node) {
      if (node.isOpen) this.setOpen(node, false);
      else if (node.depth > 0) this.actions.select(node.parent);
    } else if (key === " " && node) {
      this.setOpen(node, !node.isOpen);
    } else if (key === "Enter" && node) {
      this.actions.zoom(node.children ? node : node.parent);
    } else {
      return false;
    }
    return true;
  }

  draw() {
    const { scrollTop, clientHeight } = this.container;
    const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - 10);
    const shown = this.rows.slice(first, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + 10);
    this.surface.replaceChildren(...shown.map((node, i) => this.row(node, first + i)));
    const active = shown.indexOf(this.selected);
    if (active < 0) this.container.removeAttribute("aria-activedescendant");
    else this.container.setAttribute("aria-activedescendant", `row-${first + active}`);
  }

  row(node, index) {
    const path = element("span", "path", element("span", "twisty"), element("span", "name", node.name));
    if (node.isFlagged) path.append(mark(node.strays > 0));
    const devices = Array.from(node.shares, ([device]) => device);
    const swatches = element("span", "devices");
    if (devices.length > 4) swatches.append(counted(devices.filter((device) => device.name).length, "device"));
    else swatches.append(...devices.map((device) => painted("swatch", device)));
    if (devices.length === 1) swatches.append(element("span", "name", devices[0].name ?? "none"));
    const type = node.children ? (node.tensors ? counted(node.tensors, "tensor") : "") : node.type;
    const isShared = node.bytes === 0 && node.note;
    const size = isShared ? "shared" : node.bytes || node.tensors ? humanSize(node.bytes) : "";
    const row = element(
      "div",
      "row",
      path,
      element("span", "type muted", type),
      swatches,
      element("span", isShared ? "size muted" : "size", size),
      element("span", "share"),
    );
    Object.assign(row, {
      id: `row-${index}`,
      role: "treeitem",
      title: shortened(node.path),
      ariaLabel: [node.name, humanSize(node.bytes), ...node.phrases].join(", "),
      ariaLevel: node.depth + 1,
      ariaPosInSet: node.position + 1,
      ariaSetSize: node.parent.children.length,
      ariaSelected: node === this.selected,
      ariaExpanded: node.children ? node.isOpen : null,
    });
    row.dataset.index = index;
    row.style.top = `${index * ROW_HEIGHT}px`;
    row.style.height = `${ROW_HEIGHT}px`;
    row.style.setProperty("--depth", node.depth);
    row.style.setProperty("--share", `${(100 * node.bytes) / (this.root.bytes || 1)}%`);
    return row;
  }
}
