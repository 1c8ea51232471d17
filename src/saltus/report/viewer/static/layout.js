// Places a graph in rows from top to bottom. States take the even rows. An edge has a waypoint in each row that
// it crosses, and its label is the one next to its source, so that nothing overlaps.

const GAP = 12;

// A state lies below every earlier one that it has an edge with. Edges that lead back then point up.
function assignRows(nodes, edges) {
  const ordered = [...nodes].sort((a, b) => a.firstTurn - b.firstTurn);
  const neighbours = new Map(nodes.map((node) => [node, []]));
  for (const { from, to } of edges) {
    neighbours.get(from).push(to);
    neighbours.get(to).push(from);
  }
  for (const node of ordered) {
    const placed = neighbours.get(node).filter((other) => other.row != null);
    node.row = Math.max(0, highest(placed.map((other) => other.row + 2)));
  }
}

// A loop has only its label, just below its state.
function route(edge) {
  const direction = edge.to.row < edge.from.row ? -1 : 1;
  edge.label.row = edge.from.row + direction;
  edge.points = [edge.from, edge.label];
  if (edge.from === edge.to) return;
  for (let row = edge.label.row + direction; row !== edge.to.row; row += direction) {
    edge.points.push({ row, width: 2, height: 0 });
  }
  edge.points.push(edge.to);
}

// Each box goes as near to its wish as it can. Boxes that would overlap move as one block.
function settle(row, wishOf) {
  const wishes = new Map(row.map((box) => [box, wishOf(box)]));
  row.sort((a, b) => wishes.get(a) - wishes.get(b));
  const blocks = [];
  let offset = 0;
  for (const box of row) {
    box.offset = offset + box.width / 2;
    offset += box.width + GAP;
    let block = { boxes: [box], shift: wishes.get(box) - box.offset };
    while (blocks.length && blocks.at(-1).shift > block.shift) {
      const boxes = blocks.pop().boxes.concat(block.boxes);
      block = { boxes, shift: mean(boxes.map((each) => wishes.get(each) - each.offset)) };
    }
    blocks.push(block);
  }
  for (const { boxes, shift } of blocks) boxes.forEach((box) => (box.x = shift + box.offset));
}

function spread(rows) {
  const toward = (side) => (box) => mean(side(box).map((other) => other.x)) ?? box.x ?? 0;
  const pass = (order, side) => order.forEach((row) => settle(row, toward(side)));
  const upwards = [...rows].reverse();
  for (let sweep = 0; sweep < 4; sweep++) {
    pass(rows, (box) => box.above);
    pass(upwards, (box) => box.below);
  }
  pass(rows, (box) => box.above);
  for (let sweep = 0; sweep < 8; sweep++)
    pass(sweep % 2 ? rows : upwards, (box) => [...box.above, ...box.below]);
}

// Gives each node, label and waypoint its centre, and returns the size of the whole.
function layOut(nodes, edges) {
  assignRows(nodes, edges);
  edges.forEach(route);
  const boxes = [...new Set([...nodes, ...edges.flatMap((edge) => edge.points)])];
  for (const box of boxes) Object.assign(box, { above: [], below: [] });
  for (const { points } of edges) {
    for (let i = 1; i < points.length; i++) {
      const [upper, lower] = points.slice(i - 1, i + 1).sort((a, b) => a.row - b.row);
      upper.below.push(lower);
      lower.above.push(upper);
    }
  }
  const rows = [...groupBy(boxes, (box) => box.row)].sort(([a], [b]) => a - b).map(([, row]) => row);
  spread(rows);

  const left = lowest(boxes.map((box) => box.x - box.width / 2)) - GAP;
  let top = GAP;
  for (const row of rows) {
    const height = highest(row.map((box) => box.height));
    for (const box of row) Object.assign(box, { x: box.x - left, y: top + height / 2, rowHeight: height });
    top += height + 20;
  }
  return { width: highest(boxes.map((box) => box.x + box.width / 2)) + GAP, height: top };
}
