// The viewer's arithmetic for `bellman`, which needs the values of all the group's states for any one step.
// Shown by default, in position 3.

// For each step, the mean of `of` over the steps that have the same key.
function meansBy(steps, keyOf, of) {
  const means = new Map([...groupBy(steps, keyOf)].map(([key, set]) => [key, mean(set.map(of))]));
  return (step) => means.get(keyOf(step));
}

// The state in which each step's value goes on; null where its episode is over.
function successors(steps) {
  const stateAt = new Map(steps.map((step) => [step.episode.nodes[step.t], step.match]));
  return new Map(
    steps.map((step, i) => {
      const { episode, t } = step;
      if (t + 1 < episode.actions.length) return [step, steps[i + 1].match];
      return [step, episode.ending === "turn_limit" ? (stateAt.get(episode.nodes[t + 1]) ?? null) : null];
    }),
  );
}

// Sweeps until nothing moves. The prior makes each sweep a contraction.
function solveValues(steps, next, { gamma, prior }, meanReturn) {
  const states = groupBy(steps, (step) => step.match);
  const values = new Map([...states.keys()].map((state) => [state, 0]));
  const reward = (step) => step.episode.rewards[step.t];
  const target = (step) => reward(step) + gamma * (values.get(next.get(step)) ?? 0);
  // Steps that go to the same state are summed once, so that a sweep costs no more in a huge group.
  const equations = [...states].reverse().map(([state, taken]) => ({
    state,
    visits: taken.length + prior,
    rewards: sum(taken.map(reward)) + prior * meanReturn,
    onward: [...groupBy(taken, (step) => next.get(step))].map(([to, moves]) => [to, moves.length]),
  }));
  for (let sweep = 0, moved = Infinity; moved > 1e-13 && sweep < 2000; sweep++) {
    moved = 0;
    for (const { state, visits, rewards, onward } of equations) {
      const later = sum(onward.map(([to, times]) => times * (values.get(to) ?? 0)));
      const value = (rewards + gamma * later) / visits;
      moved = Math.max(moved, Math.abs(value - values.get(state)));
      values.set(state, value);
    }
  }
  const q = meansBy(steps, (step) => `${step.match} ${step.action}`, target);
  const v = (step) => values.get(step.match);
  return { q, v, target, advantage: (step) => q(step) - v(step) };
}

function unsharedShare(steps) {
  const states = groupBy(steps, (step) => step.match);
  const lonely = new Set(
    [...states.values()].filter((set) => set.every((step) => step.e === set[0].e)).flat(),
  );
  return lonely.size / steps.filter((step) => step.t > 0 || lonely.has(step)).length || 0;
}

function bellman(step, steps, settings) {
  const { gamma, prior } = settings;
  const returns = steps.map((each) => discounted(each.episode, each.t, gamma));
  const meanReturn = mean(returns.map((each) => each.value));
  const solved = solveValues(steps, successors(steps), settings, meanReturn);
  const tied = areTied(returns.filter((_, i) => steps[i].t === 0));
  const rms = Math.sqrt(mean(steps.map((each) => solved.advantage(each) ** 2)));
  const scaled = tied ? 0 : solved.advantage(step) / (rms + EPSILON);
  const base = grpo(step, steps, {});
  const doubt = unsharedShare(steps) ** 2;
  const value = (1 - doubt) * scaled + doubt * base.value;

  const here = peersOf(step, steps);
  const alike = here.filter((peer) => peer.action === step.action).map(solved.target);
  const total = sum(here.map(solved.target));
  const [q, v] = [solved.q(step), solved.v(step)];
  const lines = [
    ["Q: mean r + γV′, this action", `(${listed(alike, " + ")}) / ${alike.length} = ${number(q)}`],
    [
      "V: all actions, and the prior",
      `(${number(total)} + ${prior} × ${operand(meanReturn)}) / (${here.length} + ${prior}) = ${number(v)}`,
    ],
    tied
      ? ["The episodes' returns tie", "0"]
      : ["(Q − V) / rms", `(${number(q)} − ${operand(v)}) / ${number(rms)} = ${signed(scaled)}`],
    ...base.lines,
    ["u: (share of unshared steps)²", `${number(Math.sqrt(doubt))}² = ${number(doubt)}`],
    [
      "Mixed by u",
      `${number(1 - doubt)} × ${operand(scaled)} + ${number(doubt)} × ${operand(base.value)} = ${signed(value)}`,
    ],
  ];
  return { value, lines, measure: { name: "r + γV′", of: solved.target } };
}

RULES.set("bellman", bellman);
