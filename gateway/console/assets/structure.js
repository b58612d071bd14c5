// Draw an outline as a tree that grows to the right.

import { h, svg } from "./dom.js";
import { count } from "./format.js";
import { icon } from "./icons.js";
import { inline, plain } from "./text.js";

const [WIDTH, HEIGHT, COLUMN, ROW] = [196, 50, 260, 62];
const MOST_NODES = 600;

export function structure(outline) {
  const nodes = new Map(
    outline.nodes.slice(0, MOST_NODES).map((node) => [node.id, { ...node, held: [], passes: [] }]),
  );
  const edges = outline.edges.filter((edge) => nodes.has(edge.source) && nodes.has(edge.target));
  for (const { source, target, kind, label } of edges) {
    if (kind === "holds") nodes.get(source).held.push(Object.assign(nodes.get(target), { role: label }));
    else nodes.get(source).passes.push(nodes.get(target).label);
  }
  let [rows, columns] = [0, 0];
  (function place(node, column) {
    for (const held of node.held) place(held, column + 1);
    columns = Math.max(columns, column);
    node.x = column * COLUMN;
    // A parent of many stays near the top, where it can be seen without scrolling.
    const [first, last] = [node.held[0], node.held.at(-1)];
    node.y = first ? Math.min((first.y + last.y) / 2, first.y + 4 * ROW) : rows++ * ROW;
  })(nodes.get(outline.nodes[0].id), 0);

  const [width, height] = [columns * COLUMN + WIDTH, (rows - 1) * ROW + HEIGHT];
  const lines = edges
    .filter((edge) => edge.kind === "holds")
    .map((edge) => line(nodes.get(edge.source), nodes.get(edge.target)));
  const left = outline.nodes.length - nodes.size;
  return h(
    "div.structure",
    { tabindex: 0, role: "group", "aria-label": "The agent's structure" },
    h(
      "div.canvas",
      { style: { width: `${width}px`, height: `${height}px` } },
      svg("svg", { width, height, "aria-hidden": "true" }, lines),
      [...nodes.values()].map(box),
    ),
    left > 0 &&
      h("p.muted", `${count(left, "more part")} not drawn. The perdure plan command lists them all.`),
  );
}

function line(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  return svg("path", { d: `M${x1} ${y1}C${x1 + 36} ${y1} ${x2 - 36} ${y2} ${x2} ${y2}` });
}

function box(node) {
  const detail = node.passes.length ? `passes to ${node.passes.join(", ")}` : node.detail;
  const style = { left: `${node.x}px`, top: `${node.y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
  const title = plain(
    [...new Set([node.label, node.detail, detail, node.description])].filter(Boolean).join("\n"),
  );
  return h(
    `div.node.is-${node.kind}.${node.needs_approval ? "gated" : ""}`,
    { style, title },
    node.role && h("span.role", node.role),
    icon(node.kind),
    h(
      "div",
      h("strong", inline(node.label)),
      h("small", node.needs_approval ? "needs approval" : inline(detail)),
    ),
  );
}
