// The viewer's arithmetic for LAVA. The models' predictions come with each step, as its details.

function lava(step, steps, { gamma }) {
  const own = Object.fromEntries(step.details);
  if (!own.sd) {
    return { value: 0, lines: [["All earned the best reward so far, or nothing tells the episodes apart", "0"]] };
  }
  const next = steps.find((other) => other.e === step.e && other.t === step.t + 1);
  const [nextValue, nextGae] = ["value", "gae"].map((name) => next?.details.get(name) ?? 0);
  const reward = step.episode.rewards[step.t];
  const error = reward + gamma * nextValue - own.value;
  const gae = error + gamma * own.lambda * nextGae;
  const mixed = gae - own.baseline + own.weight * own.predicted;
  const value = (mixed - own.mean) / own.sd;
  const lines = [
    ["V: predicted return from here", number(own.value)],
    ["V′: from the next state", next ? number(nextValue) : "0, since the episode ends"],
    [
      "δ = r + γV′ − V",
      `${number(reward)} + ${gamma} × ${operand(nextValue)} − ${operand(own.value)} = ${signed(error)}`,
    ],
    [
      "GAE = δ + γλ × the next step's",
      `${number(error)} + ${gamma} × ${number(own.lambda)} × ${operand(nextGae)} = ${signed(gae)}`,
    ],
    ["D = GAE − other episodes' here", `${number(gae)} − ${operand(own.baseline)} = ${signed(gae - own.baseline)}`],
    [
      "+ weight × P, from earlier updates",
      `${number(gae - own.baseline)} + ${number(own.weight)} × ${operand(own.predicted)} = ${signed(mixed)}`,
    ],
    [
      "Standardised over the batch",
      `(${number(mixed)} − ${operand(own.mean)}) / ${number(own.sd)} = ${signed(value)}`,
    ],
  ];
  return { value, lines, measure: { name: "GAE", of: (peer) => peer.details.get("gae") } };
}

RULES.set("lava", lava);
