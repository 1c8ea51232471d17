// An estimator's arithmetic for one step, done again with the group's own numbers.
// A rule gets the step, the group's credited steps and the settings. It returns `lines` of [what, sum], the
// `value` that they arrive at, and optionally a `measure` that it took of each step compared.
// The episode-level baselines are here. A method adds its rule with `RULES.set(name, rule)` in the
// `viewer.js` of its folder, which may call any function of this file, dom.js and data.js.

const EPSILON = 1e-6;
const TIE = 4 * 2 ** -23;

const operand = (value) => (value < 0 ? `(${number(value)})` : number(value));

function listed(values, separator) {
  const shown = values.slice(0, 12).map(separator === ", " ? (value) => number(value) : operand);
  return shown.concat(values.length > 12 ? ["…"] : []).join(separator);
}

// Each is a `value`, and the `size` of the terms that made it, which says what is mere rounding.
function areTied(sums) {
  const values = sums.map((each) => each.value);
  return highest(values) - lowest(values) <= TIE * highest(sums.map((each) => each.size));
}

function discounted(episode, from, gamma) {
  const terms = episode.rewards.slice(from).map((reward, later) => reward * gamma ** later);
  return { value: sum(terms), size: sum(terms.map(Math.abs)) };
}

function standardised(symbol, sample, pool, divide) {
  const values = pool.map((each) => each.value);
  const [centre, spread] = [mean(values), deviation(values)];
  const lines = [[`${symbol} of all ${count(pool.length)}`, listed(values, ", ")]];
  if (areTied(pool)) {
    return { value: 0, lines: [...lines, [pool.length > 1 ? "They tie" : "It is alone", "0"]] };
  }
  const value = (sample.value - centre) / (divide ? spread + EPSILON : 1);
  const difference = `${number(sample.value)} − ${operand(centre)}`;
  const line = divide
    ? [`(${symbol} − mean) / sd`, `(${difference}) / ${number(spread)} = ${signed(value)}`]
    : [`${symbol} − mean`, `${difference} = ${signed(value)}`];
  return { value, lines: [...lines, line] };
}

const rewardPool = (steps, pool) => steps.filter((step) => pool === "steps" || step.t === 0);

function grpo(step, steps, { pool, divide_by_std = true }) {
  const total = ({ episode }) => discounted(episode, 0, 1);
  return standardised("R", total(step), rewardPool(steps, pool).map(total), divide_by_std);
}

const drGrpo = (step, steps, { pool }) => grpo(step, steps, { pool, divide_by_std: false });

function rloo(step, steps, settings) {
  const centred = drGrpo(step, steps, settings);
  const n = rewardPool(steps, settings.pool).length;
  const others = Math.max(n - 1, 1);
  const value = (centred.value * n) / others;
  const line = ["× n / (n − 1)", `${number(centred.value)} × ${n} / ${others} = ${signed(value)}`];
  return { value, lines: [...centred.lines, line] };
}

const RULES = new Map(Object.entries({ grpo, dr_grpo: drGrpo, rloo }));

// From each step to what the estimator saw of it. A step that a key skipped has a negative id and is not seen;
// its reward goes to the last step before it that stays, or else to the first.
function asSeen(steps) {
  const seen = new Map();
  for (const played of groupBy(steps, (step) => step.e).values()) {
    const { episode } = played[0];
    const staying = played.filter((step) => !(step.match < 0));
    const kept = staying.length ? staying : played.slice(0, 1);
    const shortened = {
      ...episode,
      actions: kept.map((step) => step.action),
      nodes: [...kept.map((step) => episode.nodes[step.t]), episode.nodes.at(-1)],
      rewards: kept.map((step, i) => sum(episode.rewards.slice(i && step.t, kept[i + 1]?.t))),
    };
    kept.forEach((step, t) => seen.set(step, { ...step, t, episode: shortened }));
  }
  return seen;
}

// Null if the method has no rule here, or if the rule does not arrive at the estimator's own value, as when
// a key rewrote what the estimator saw. Sums that explain another number would be worse than none.
function workOut(method, step, steps) {
  const rule = RULES.get(method.rule);
  const seen = asSeen(steps.filter((each) => each.advantage != null));
  if (!rule || !seen.has(step)) return null;
  const { value, lines, measure } = rule(seen.get(step), [...seen.values()], method.settings);
  if (!agree(value, step.advantage)) return null;
  return {
    value,
    lines,
    measure: measure && { name: measure.name, of: (peer) => measure.of(seen.get(peer)) },
  };
}
