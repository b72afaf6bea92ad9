
// Joins the parts of the page, and holds what they share: the selection, the zoom and the filter.

class Page {
  constructor(data) {
    Object.assign(this, buildModel(data));
    this.selected = null;
    this.zoomed = this.root;
    /** This is the device or the kind of finding to which the page is narrowed, if any. */
    this.only = null;

    document.querySelector("main").hidden = false;
    this.map = new Treemap(byId("map"), this);
    this.tree = new Tree(byId("tree"), this.root, this);
    this.showHeader(data);
    byId("findings").append(...findingCards(data, this.leaves, this));
    if (this.root.strays > 0) byId("key").append(mark(true), "stray");
    if (this.root.otherFindings > 0) byId("key").append(mark(false), "other finding");
    this.addListeners();
    this.zoom(this.root);
    this.tree.reset(false);
  }

  showHeader(data) {
    const held = this.devices.filter((device) => device.bytes > 0 || device.tensors > 0);
    const otherBytes = held.find((device) => device.name === null)?.bytes ?? 0;
    const facts = [data.format, counted(this.root.tensors, "tensor"), humanSize(this.root.bytes - otherBytes)];
    if (otherBytes > 0) facts.push(`${humanSize(otherBytes)} outside tensors`);
    byId("facts").textContent = facts.filter(Boolean).join(" \u00b7 ");
    const describe = (device) => `${device.label}: ${humanSize(device.bytes)}`;
    byId("map").ariaLabel = `Treemap of bytes. ${held.slice(0, 16).map(describe).join(", ")}. The tree lists the same.`;
    for (const device of held) {
      device.button = button(
        "",
        () => this.narrowTo(this.only === device ? null : device),
        painted("swatch", device),
        element("strong", "name", device.label),
        element("span", "muted", humanSize(device.bytes)),
      );
      device.button.ariaPressed = false;
      if (device.tensors > 0) device.button.title = counted(device.tensors, "tensor");
      byId("legend").append(device.button);
    }
  }

  addListeners() {
    const search = byId("search");
    search.addEventListener("input", () => this.filter());
    search.addEventListener("keydown", (event) => {
      if (event.isComposing || (event.key !== "Enter" && event.key !== "ArrowDown")) return;
      event.preventDefault();
      const first = this.tree.rows.find((node) => !node.children);
      if (first) this.visit(first);
    });
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      search.focus();
      search.select();
    });
    byId("clear").addEventListener("click", () => {
      this.showAll();
      search.focus();
    });
    byId("zoom").addEventListener("click", () => {
      this.zoom(this.selected);
      byId("tree").focus({ preventScroll: true });
    });
    new ResizeObserver(() => this.drawMap()).observe(byId("map"));
    new ResizeObserver(() => this.tree.draw()).observe(byId("tree"));
  }

  drawMap() {
    this.map.draw(this.zoomed);
    this.map.point(this.selected);
  }

  select(node) {
    if (node === this.root) return;
    if (!node.isMatch) this.showAll();
    this.selected = node;
    const { lineage } = node;
    if (!lineage.includes(this.zoomed)) this.zoom(this.zoomed.lineage.findLast((each) => lineage.includes(each)));
    this.tree.reveal(node);
    this.map.point(node);
    this.describe(null);
  }

  /** Selects a node, and moves the keyboard's focus to it. */
  visit(node) {
    this.select(node);
    byId("tree").focus();
  }

  /** Describes the node under the pointer. Without one, it describes the selection. */
  describe(pointed) {
    const node = pointed ?? this.selected;
    byId("zoom").hidden = !this.selected?.children || this.selected === this.zoomed;
    if (!node?.parent) {
      byId("detail").replaceChildren(element("span", "muted", "Area stands for bytes. Click a group to zoom in."));
      return;
    }
    const facts = node.bytes > 0 || node.children ? [humanSize(node.bytes), ...node.phrases] : node.phrases;
    byId("detail").replaceChildren(
      element("code", "", shortened(node.path)),
      element("span", "muted", shortened(facts.join(" \u00b7 "))),
    );
  }

  zoom(group) {
    this.zoomed = group;
    const hadFocus = byId("crumbs").contains(document.activeElement);
    const crumbs = group.lineage.map((node) => button("link name", () => this.zoom(node), node.name));
    crumbs.at(-1).ariaCurrent = "location";
    byId("crumbs").replaceChildren(...crumbs.flatMap((crumb) => ["\u203a", crumb]).slice(1));
    if (hadFocus) crumbs.at(-1).focus();
    this.drawMap();
    this.describe(null);
  }

  zoomOut() {
    if (this.zoomed.parent) this.zoom(this.zoomed.parent);
  }

  narrowTo(only) {
    this.only = only;
    for (const device of this.devices) {
      if (device.button) device.button.ariaPressed = device === only;
    }
    this.filter();
  }

  showAll() {
    byId("search").value = "";
    this.narrowTo(null);
  }

  showKind(kind) {
    byId("search").value = "";
    this.narrowTo(kind);
    this.visit(this.leaves[kind.entries[0][0]]);
  }

  filter() {
    const { only } = this;
    const query = byId("search").value.trim();
    const hasWords = searchFor(query);
    const isKept = (leaf) => !only || leaf.device === only || leaf.findings.some(([kind]) => kind === only);
    const found = [];
    markMatches(this.root, (leaf) => isKept(leaf) && hasWords(leaf), found);
    const isFiltered = Boolean(query || only);
    const bytes = found.reduce((sum, leaf) => sum + leaf.bytes, 0);
    const summary = found.length > 0 ? `${numbers.format(found.length)} found, ${humanSize(bytes)}` : "None found";
    byId("matches").textContent = isFiltered ? summary : "";
    byId("clear").hidden = !isFiltered;
    this.tree.reset(isFiltered);
    this.drawMap();
  }
}

new Page(JSON.parse(byId("data").textContent));
