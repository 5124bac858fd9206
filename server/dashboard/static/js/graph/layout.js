// Places a graph's layers in ranks, and folds the ranks into columns like a newspaper's text.
//
// An edge that skips ranks gets a thin slot, a wire, in each one that it passes. So every piece of
// an edge joins neighbouring ranks, and none runs behind a layer.

export const WIDTH = 188;
export const HEIGHT = 46;
const PITCH = HEIGHT + 22;
const GAP = 14;
const WIRE = 2;
const GUTTER = 56;
const FEWEST_RANKS = 6;

/** The centre of each layer, an SVG path for the edges that leave each, and the whole size. */
export function layOut(layers, aspect) {
  const ranks = slotsOf(layers, ranksOf(layers));
  ranks.forEach(spread);
  const size = fold(ranks, aspect);
  const [centres, paths] = [[], layers.map(() => "")];
  for (const slot of ranks.flat()) {
    if (!slot.isWire) centres[slot.layer] = slot;
    for (const above of slot.above) paths[above.layer] += edge(above, slot);
  }
  return { centres, paths, ...size };
}

function ranksOf(layers) {
  const ranks = [];
  const firstReader = [];
  for (const { sources = [] } of layers)
    ranks.push(Math.max(-1, ...sources.map((i) => ranks[i])) + 1);
  // A branch from an input starts no earlier than it must.
  for (let i = layers.length - 1; i >= 0; i--) {
    const { sources = [] } = layers[i];
    if (!sources.length && i in firstReader) ranks[i] = firstReader[i] - 1;
    for (const source of sources)
      firstReader[source] = Math.min(firstReader[source] ?? Infinity, ranks[i]);
  }
  return ranks;
}

function slotsOf(layers, rankOf) {
  const ranks = [];
  function add(slot) {
    (ranks[slot.rank] ??= []).push(slot);
    return slot;
  }
  const trails = []; // for each layer, its own slot and then its wires
  layers.forEach(({ sources = [] }, layer) => {
    const rank = rankOf[layer];
    const above = sources.map((source) => {
      const trail = trails[source];
      for (let last = trail.at(-1); last.rank < rank - 1; last = trail.at(-1)) {
        trail.push(add({ layer: source, rank: last.rank + 1, isWire: true, above: [last] }));
      }
      return trail[rank - 1 - rankOf[source]];
    });
    trails[layer] = [add({ layer, rank, isWire: false, above })];
  });
  return ranks.filter(Boolean);
}

const widthOf = (slot) => (slot.isWire ? WIRE : WIDTH);
const mean = (values) => values.reduce((a, b) => a + b, 0) / (values.length || 1);

/** Each slot goes under what it reads, and wires make way for layers. */
function spread(slots) {
  for (const slot of slots) {
    const layers = slot.above.filter((above) => !above.isWire);
    slot.x = mean((layers.length ? layers : slot.above).map((above) => above.x));
  }
  slots.sort((a, b) => a.x - b.x || a.isWire - b.isWire);
  const layers = slots.filter((slot) => !slot.isWire);
  let right = 0;
  for (const slot of slots) {
    slot.x = right + widthOf(slot) / 2;
    right += widthOf(slot) + (slot.isWire ? GAP / 2 : GAP);
  }
  const middle = mean((layers.length ? layers : slots).map((slot) => slot.x));
  for (const slot of slots) slot.x -= middle;
}

function extent(ranks) {
  const left = Math.min(...ranks.map(([first]) => first.x - widthOf(first) / 2));
  const right = Math.max(...ranks.map((slots) => slots.at(-1).x + widthOf(slots.at(-1)) / 2));
  return { left, right };
}

function fold(ranks, aspect) {
  const usual = mean(ranks.map((rank) => extent([rank]).right - extent([rank]).left)) + GUTTER;
  const wanted = Math.max(FEWEST_RANKS, Math.sqrt((ranks.length * usual) / aspect / PITCH));
  const length = Math.ceil(ranks.length / Math.max(1, Math.round(ranks.length / wanted)));
  let x = GUTTER / 2;
  let longest = 0;
  for (let rest = ranks; rest.length;) {
    const column = rest.slice(0, cutOf(rest, length));
    rest = rest.slice(column.length);
    longest = Math.max(longest, column.length);
    const { left, right } = extent(column);
    const gutter = x + right - left + GUTTER / 2;
    column.forEach((slots, row) => {
      for (const slot of slots) {
        Object.assign(slot, { x: slot.x - left + x, y: (row + 1) * PITCH, gutter });
      }
    });
    x = gutter + GUTTER / 2;
  }
  return { width: x - GUTTER / 2, height: (longest + 1) * PITCH };
}

/** How many ranks a column takes: about `length`, ending where the fewest tensors cross. */
function cutOf(ranks, length) {
  if (ranks.length <= length + 1) return ranks.length;
  const cuts = [0, 1, -1, -2].map((more) => length + more);
  return cuts.sort((a, b) => ranks[a - 1].length - ranks[b - 1].length)[0];
}

function edge(from, to) {
  const [start, end] = [from.y + HEIGHT / 2, to.y - HEIGHT / 2];
  const through = to.isWire ? `v${HEIGHT}` : "";
  if (end > start) {
    const middle = (start + end) / 2;
    return `M${from.x} ${start}C${from.x} ${middle} ${to.x} ${middle} ${to.x} ${end}${through}`;
  }
  // From the foot of one column, up the gutter, to the head of the next.
  const turn = (x, y, dx, dy) => `q${x * 10} ${y * 10} ${dx * 10} ${dy * 10}`;
  return (
    `M${from.x} ${start}v6${turn(0, 1, 1, 1)}H${from.gutter - 10}${turn(1, 0, 1, -1)}` +
    `V${end - 6}${turn(0, -1, 1, -1)}H${to.x - 10}${turn(1, 0, 1, 1)}V${end}${through}`
  );
}
