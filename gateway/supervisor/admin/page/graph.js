// A composed application as a graph: callers before callees, across a screen or down a phone.

const BOX = { width: 164, height: 66 };
const MAX_BOXES = 40;
const MAX_TITLE = 18;

function nodesOf(app) {
  const key = (application, name) => JSON.stringify([application, name]);
  const nodes = new Map(app.deployments.slice(0, MAX_BOXES).map((d) =>
    [key(app.name, d.name), { ...d, edges: [] }]));
  for (const caller of [...nodes.values()]) {
    for (const calls of caller.calls) {
      const callee = key(calls.application, calls.deployment);
      if (!nodes.has(callee) && calls.application !== app.name) {
        const { deployment: name, application: foreign, time_share } = calls;
        nodes.set(callee, { name, foreign, time_share, edges: [] });
      }
      if (nodes.has(callee)) caller.edges.push({ calls, to: nodes.get(callee) });
    }
  }
  return [...nodes.values()];
}

// Longest-path layering, in an order in which callers come first. A cycle's last edge is ignored.
function layersOf(nodes, ingress) {
  const order = [];
  const seen = new Set();
  const visit = (node) => {
    if (seen.has(node)) return;
    seen.add(node);
    node.edges.forEach(({ to }) => visit(to));
    order.unshift(node);
  };
  const isIngress = (node) => node.name === ingress && !node.foreign;
  [...nodes.filter(isIngress), ...nodes].forEach(visit);
  const depths = new Map(order.map((node) => [node, isIngress(node) || !ingress ? 0 : 1]));
  order.forEach((node, place) => {
    for (const { to } of node.edges.filter(({ to }) => order.indexOf(to) > place)) {
      depths.set(to, Math.max(depths.get(to), depths.get(node) + 1));
    }
  });
  const layers = [];
  for (const node of nodes) (layers[depths.get(node)] ??= []).push(node);
  return layers.filter(Boolean);
}

// Gives each node its `x` and `y`, and returns the picture's size.
function place(layers, across) {
  const step = across
    ? { x: BOX.width + 130, y: BOX.height + 14 } : { x: BOX.width + 8, y: BOX.height + 46 };
  const widest = Math.max(...layers.map((layer) => layer.length));
  layers.forEach((layer, depth) => layer.forEach((node, index) => {
    const side = index + (widest - layer.length) / 2;
    node.x = 1 + step.x * (across ? depth : side);
    node.y = 1 + step.y * (across ? side : depth);
  }));
  const end = (axis) => Math.max(...layers.flat().map((node) => node[axis])) + 1;
  return { width: end("x") + BOX.width, height: end("y") + BOX.height };
}

function box(node) {
  const isWell = !node.state || ["green", "quiet"].includes(stateColour(node.state));
  const colour = isWell ? "" : stateColour(node.state);
  const title = node.name.length > MAX_TITLE ? `${node.name.slice(0, MAX_TITLE - 1)}…` : node.name;
  const time = node.own_ms == null ? "no calls" : `${number(node.own_ms)} ms a call`;
  const load = `load ${outOf(node.load, node.capacity)}`;
  const lines = node.foreign ? [`in ${node.foreign}`] : [time, isWell ? load : words(node.state)];
  const width = (BOX.width - 2) * (node.time_share ?? 0);
  return draw("g", { class: node.foreign ? "foreign" : "", transform: `translate(${node.x} ${node.y})` },
    draw("title", {}, node.name),
    draw("rect", { class: `box ${colour}`, ...BOX, rx: 5 }),
    draw("rect", { class: "blue", x: 1, y: BOX.height - 6, width, height: 5, rx: 2 }),
    draw("text", { class: "title", x: 8, y: 18 }, title),
    draw("text", { class: "title blue", x: BOX.width - 8, y: 36, "text-anchor": "end" },
      node.time_share == null ? "" : percent(node.time_share)),
    ...lines.map((line, i) =>
      draw("text", { class: (i && colour) || "quiet", x: 8, y: 36 + 16 * i }, line)));
}

// Returns the arrow and its label, which is drawn above every arrow.
function arrow(from, { to, calls }, across) {
  const [x1, y1, x2, y2] = across
    ? [from.x + BOX.width, from.y + BOX.height / 2, to.x, to.y + BOX.height / 2]
    : [from.x + BOX.width / 2, from.y + BOX.height, to.x + BOX.width / 2, to.y];
  const [dx, dy] = across ? [50, 0] : [0, 22];
  const head = across ? "m-6 -4l6 4l-6 4" : "m-4 -6l4 6l4 -6";
  const d = `M${x1} ${y1}C${x1 + dx} ${y1 + dy} ${x2 - dx} ${y2 - dy} ${x2} ${y2}${head}`;
  const colour = calls.carried_per_second > calls.per_second / 2 ? "green" : "quiet";
  const text = calls.per_second ? `${number(calls.per_second)}/s, +${number(calls.overhead_ms)} ms` : "";
  const at = across ? { x: x2 - 10, y: y2 - 7, "text-anchor": "end" }
    : { x: x2, y: y2 - 11, "text-anchor": "middle" };
  // Callers of one deployment take a line each.
  to.labels = (to.labels ?? -1) + (text ? 1 : 0);
  at.y += across && y2 > y1 ? 22 + 12 * to.labels : -12 * to.labels;
  return [draw("path", { class: colour, d }), draw("text", { class: `label ${colour}`, ...at }, text)];
}

function graph(app) {
  const nodes = nodesOf(app);
  const layers = layersOf(nodes, app.ingress);
  const room = document.getElementById("applications").clientWidth - 26;
  const across = place(layers, true).width <= room;
  const { width, height } = place(layers, across);
  // It shrinks a little to fit, and beyond that it scrolls.
  const scale = Math.max(Math.min(room / width, 1), 0.62);
  const arrows = nodes.flatMap((node) => node.edges.map((edge) => arrow(node, edge, across)));
  const handles = app.handle_time_share == null
    ? "" : `. Handle calls take ${percent(app.handle_time_share)}, shown per call on the arrows`;
  const size = { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale };
  return make("figure", "graph",
    make("figcaption", "", `Each deployment's own time, and its share${handles}. Green arrows take the link`),
    draw("svg", size,
      ...arrows.map(([line]) => line), ...nodes.map(box), ...arrows.map(([, label]) => label)));
}
