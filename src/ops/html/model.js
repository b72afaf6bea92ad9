
// Groups the engine's leaves into a tree, and searches it.

// The lengths share no factor, so 56 accelerators differ in at least one of the two.
const HUES = [255, 155, 305, 205, 355, 118, 280];
const PATTERNS = ["plain", "dots", "across", "upright", "checks", "backward", "tiles", "rings"];

/** The rest of a deeper path is one name. That bounds every recursion over the tree. */
const MAX_LEVELS = 24;

/** Matches one level of a path, with the `/` or `.` before it. A quoted key is one level. */
const LEVEL = /[/.]?(?:"[^"\\]*(?:\\.[^"\\]*)*"|\.*[^/.]*)/y;

/** A group or a leaf. Its counts cover all that is below it. */
class TreeNode {
  constructor(path) {
    this.path = path;
    this.name = "";
    this.parent = null;
    this.depth = -1;
    this.position = 0;
    this.children = null;
    this.bytes = 0;
    this.tensors = 0;
    this.strays = 0;
    this.otherFindings = 0;
    this.isMatch = true;
    this.isOpen = false;
    // A leaf has these four. `findings` holds pairs of a kind and a text.
    this.device = null;
    this.type = "";
    this.note = "";
    this.findings = [];
    // A group has this map from each of its devices to their bytes.
    this.devices = null;
  }

  get isFlagged() {
    return this.strays + this.otherFindings > 0;
  }

  /** Returns a name that can stand alone, which is "layers.5" for "5". */
  get label() {
    const isNumber = /^\d+$/.test(this.name);
    return (isNumber && this.path.slice(-60).match(/[^/."]+[/.]\d+$/)?.[0]) || this.name;
  }

  /** Returns pairs of a device and its bytes. */
  get shares() {
    return this.devices ?? [[this.device, this.bytes]];
  }

  /** Returns the nodes from the root down to this one. */
  get lineage() {
    return this.parent ? [...this.parent.lineage, this] : [this];
  }

  /** Returns the first stray below this node, or else its first other finding. */
  get firstFlagged() {
    const child = this.children?.find((node) => (this.strays ? node.strays : node.otherFindings));
    return child ? child.firstFlagged : this;
  }

  /** Returns what there is to say besides the path and the size. */
  get phrases() {
    if (!this.children) {
      const findings = this.findings.map(([kind, text]) => `${kind.noun}: ${text}`);
      return [this.type, this.device.name, this.note, ...findings].filter(Boolean);
    }
    const counts = [[this.tensors, "tensor"], [this.strays, "stray"], [this.otherFindings, "other finding"]];
    return counts.filter(([count]) => count).map(([count, noun]) => counted(count, noun));
  }
}

function readLeaves(data) {
  const devices = new Map();
  const leaves = data.leaves.map(([path, bytes, tensors, deviceText, type, note]) => {
    const name = deviceText === null ? null : shortened(data.texts[deviceText], 40);
    if (!devices.has(deviceText)) devices.set(deviceText, { name, bytes: 0, tensors: 0 });
    const leaf = new TreeNode(path);
    leaf.bytes = bytes;
    leaf.tensors = tensors;
    leaf.type = data.texts[type];
    leaf.note = data.texts[note];
    leaf.device = devices.get(deviceText);
    leaf.device.bytes += bytes;
    leaf.device.tensors += tensors;
    return leaf;
  });
  for (const kind of [data.strays, ...data.otherFindings]) {
    for (const [index, text] of kind.entries) {
      leaves[index].findings.push([kind, text]);
      ++leaves[index][kind === data.strays ? "strays" : "otherFindings"];
    }
  }
  return { leaves, devices: [...devices.values()] };
}

/** Sorts the devices and gives each its look. The CPU and other data have the same hue on every page. */
function styleDevices(devices) {
  const collator = new Intl.Collator("en", { numeric: true });
  const rank = (device) => (device.name === null ? 3 : device.name === "cpu" ? 1 : device.tensors ? 0 : 2);
  devices.sort((a, b) => rank(a) - rank(b) || collator.compare(a.name, b.name));
  let next = 0;
  for (const device of devices) {
    if (device.name === null) {
      Object.assign(device, { label: "not tensors", hue: 260, pattern: "weave" });
    } else if (device.name === "cpu") {
      Object.assign(device, { label: "cpu", hue: 82, pattern: "diagonal" });
    } else {
      const look = { hue: HUES[next % HUES.length], pattern: PATTERNS[next % PATTERNS.length] };
      Object.assign(device, { label: device.name }, look);
      ++next;
    }
  }
  // Most of the picture is calm if the largest device takes the plain look from the first one.
  const largest = devices.reduce((a, b) => (b.name !== null && b.bytes > a.bytes ? b : a), devices[0]);
  if (!largest?.name) return;
  if (devices[0].pattern === "plain") devices[0].pattern = largest.pattern;
  largest.pattern = "plain";
}

function groupLeaves(leaves) {
  const newGroup = (path) => ({ node: Object.assign(new TreeNode(path), { children: [] }), inner: new Map() });
  const top = newGroup("");
  for (const leaf of leaves) {
    let group = top;
    LEVEL.lastIndex = 0;
    for (let level = 1; level < MAX_LEVELS; ++level) {
      const [key] = LEVEL.exec(leaf.path);
      if (LEVEL.lastIndex >= leaf.path.length) break;
      if (!group.inner.has(key)) {
        group.inner.set(key, newGroup(leaf.path.slice(0, LEVEL.lastIndex)));
        group.node.children.push(group.inner.get(key).node);
      }
      group = group.inner.get(key);
    }
    group.node.children.push(leaf);
  }
  return top.node;
}

/** Replaces each group that has one child by that child, names the nodes, and adds up their counts. */
function finishGroup(group) {
  const start = group.parent ? group.path.length + 1 : 0;
  group.devices = new Map();
  // safetensors sorts its keys as text, which puts layer 10 before layer 2.
  const numberOf = (child) => parseInt(child.path.slice(start), 10);
  if (group.children.every((child) => numberOf(child) >= 0)) group.children.sort((a, b) => numberOf(a) - numberOf(b));
  group.children = group.children.map((child, position) => {
    while (child.children?.length === 1) [child] = child.children;
    child.parent = group;
    child.depth = group.depth + 1;
    child.position = position;
    child.name = shortened(child.path.slice(start) || child.path);
    if (child.children) finishGroup(child);
    group.bytes += child.bytes;
    group.tensors += child.tensors;
    group.strays += child.strays;
    group.otherFindings += child.otherFindings;
    addShares(group.devices, child);
    return child;
  });
}

function addShares(totals, node) {
  for (const [device, bytes] of node.shares) totals.set(device, (totals.get(device) ?? 0) + bytes);
}

function buildModel(data) {
  const { leaves, devices } = readLeaves(data);
  styleDevices(devices);
  const root = groupLeaves(leaves);
  root.name = "Everything";
  finishGroup(root);
  return { root, leaves, devices };
}

/** Returns a test for leaves that have every word of `query` in their path or description. */
function searchFor(query) {
  const words = query.toLowerCase().split(/[\s*]+/).filter(Boolean);
  return (leaf) =>
    words.every((word) => {
      leaf.searchText ??= [leaf.path, leaf.type, leaf.device.label, ...leaf.findings.map(([kind]) => kind.noun)]
        .join("\n")
        .toLowerCase();
      return leaf.searchText.includes(word);
    });
}

/** Sets `isMatch` on the leaves that pass `test` and on the groups above them, and adds those leaves to `found`. */
function markMatches(node, test, found) {
  const before = found.length;
  if (node.children) node.children.forEach((child) => markMatches(child, test, found));
  else if (test(node)) found.push(node);
  node.isMatch = found.length > before;
}
