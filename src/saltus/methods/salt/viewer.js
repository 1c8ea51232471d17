// The viewer's arithmetic for SALT: the mean of the base advantages on one edge.
// Shown by default, in position 1.

function salt(step, steps, settings) {
  const rule = RULES.get(settings.base);
  const base = rule ? rule(step, steps, settings) : { value: step.base, lines: [] };
  const bases = peersOf(step, steps).map((peer) => (peer === step ? base.value : peer.base));
  const value = mean(bases);
  const line =
    bases.length > 1
      ? ["Mean on this edge", `(${listed(bases, " + ")}) / ${bases.length} = ${signed(value)}`]
      : ["Alone on its edge", `it keeps its base, ${signed(value)}`];
  return { value, lines: [...base.lines, line], measure: { name: "base", of: (peer) => peer.base } };
}

RULES.set("salt", salt);
