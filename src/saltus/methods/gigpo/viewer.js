// The viewer's arithmetic for GiGPO: an episode term, and a step term among the steps in one state.
// Shown by default, in position 2.

function gigpo(step, steps, settings) {
  const { gamma, step_weight, divide_by_std } = settings;
  const returnOf = (peer) => discounted(peer.episode, peer.t, gamma);
  const episodeTerm = grpo(step, steps, settings);
  const stepTerm = standardised("G", returnOf(step), peersOf(step, steps).map(returnOf), divide_by_std);
  const value = episodeTerm.value + step_weight * stepTerm.value;
  const rewards = step.episode.rewards.slice(step.t).map((reward, later) => ({ reward, later }));
  const terms = rewards
    .filter((each) => each.reward)
    .map((each) => `${operand(each.reward)} × ${gamma}^${each.later}`);
  const lines = [
    ...episodeTerm.lines,
    [
      "Return from here, G",
      terms.length ? `${shorten(terms.join(" + "), 160)} = ${number(returnOf(step).value)}` : "0",
    ],
    ...stepTerm.lines,
    [
      "Episode + step term",
      `${number(episodeTerm.value)} + ${step_weight} × ${operand(stepTerm.value)} = ${signed(value)}`,
    ],
  ];
  return { value, lines, measure: { name: "G", of: (peer) => returnOf(peer).value } };
}

RULES.set("gigpo", gigpo);
