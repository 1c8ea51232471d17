// The loss mask: which of a step's tokens were trained on.

const ORIGINS = { s: "sampled", d: "demonstrated", f: "forced", c: "copied from the parent episode" };
const isScored = (origin) => origin === "s" || origin === "d";
const decoded = (id) => textOf(id).replaceAll("\n", "↵");

function tokenRows({ method, scale }, step) {
  const { episode, t } = step;
  const stored = DATA.methods.findIndex((each) => each.stored);
  // An episode that training left out has no stored advantage, and none of its tokens carried a loss.
  const used = stored < 0 || episode.credit[stored] != null;
  const byToken = episode.credit[method]?.tokens?.[t];
  let scoredSoFar = 0;

  function token(call, id, i) {
    const origin = call.origins[i];
    const advantage = isScored(origin) ? (byToken?.[scoredSoFar++] ?? step.advantage) : null;
    const trained = used && isScored(origin);
    const logprob = call.logprobs[i];
    const facts = [
      ORIGINS[origin],
      trained ? `advantage ${signed(advantage)}` : "no loss",
      logprob != null && `probability ${percent(Math.exp(logprob))}`,
    ];
    const style = trained && {
      background: scale.colour(advantage, 0.3),
      borderColor: scale.colour(advantage),
    };
    return html(
      "span",
      { class: ["token", trained && "trained"], style, title: facts.filter(Boolean).join(", ") },
      decoded(id),
    );
  }

  function row(call) {
    const trained = used ? [...call.origins].filter(isScored).length : 0;
    const role = call.role ? `${call.role}: ` : "";
    const summary = `${role}loss on ${count(trained)} of ${plural(call.origins.length, "reply token")}`;
    if (!call.tokens) return html("div", { class: "tokens" }, html("small", {}, summary));
    return html(
      "div",
      { class: "tokens" },
      html("span", { class: "prompt", title: "The end of the prompt" }, "…", call.before.map(decoded)),
      call.tokens.map((id, i) => token(call, id, i)),
      html("small", {}, `${summary}, none of ${count(call.prompt)} in the prompt`),
    );
  }

  return (episode.more[t].calls ?? []).map(row);
}
