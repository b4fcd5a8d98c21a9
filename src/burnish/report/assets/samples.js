// The browser of samples: a step's groups, each with its prompt once and its episodes best first.

const ENDINGS = new Map([
  ["length", "cut off"],
  ["no_room", "no room for a reply"],
  ["rounds", "out of turns"],
]);

async function showSamples(runs) {
  const [chooser, slider] = [byId("sample-run"), byId("sample-step")];
  const unpacked = [];
  let [groups, steps] = [[], []];

  function showStep(index) {
    const step = steps[index];
    slider.value = index;
    slider.ariaValueText = byId("sample-step-value").value = `Step ${count(step)}`;
    fill(byId("groups"), groups.filter((group) => group.step === step).map(groupPanel));
  }

  async function showRun() {
    const index = chooser.selectedIndex;
    const loaded = await (unpacked[index] ??= unpack(`samples-${index}`));
    if (index !== chooser.selectedIndex) return;
    const current = steps[slider.value] ?? Infinity; // another run opens at the same step, for comparison
    groups = loaded;
    steps = [...new Set(groups.map((group) => group.step))];
    slider.max = steps.length - 1;
    byId("stepper").hidden = steps.length === 0;
    if (steps.length) showStep(nearest(steps, current));
    else fill(byId("groups"), element("p.muted", "This run has recorded no samples."));
  }

  const move = (by) => showStep(Math.min(Math.max(slider.valueAsNumber + by, 0), steps.length - 1));
  fill(
    chooser,
    runs.map((run) => element("option", run.name)),
  );
  byId("sample-runs").hidden = runs.length === 1;
  chooser.onchange = showRun;
  slider.oninput = () => move(0);
  byId("earlier").onclick = () => move(-1);
  byId("later").onclick = () => move(1);
  await showRun();
}

function groupPanel(group) {
  const episodes = group.episodes.toSorted(
    (one, other) => (other.reward ?? -Number.MAX_VALUE) - (one.reward ?? -Number.MAX_VALUE),
  );
  const prompt = sharedPrompt(episodes);
  const scale = Math.max(...episodes.map((episode) => Math.abs(episode.advantage ?? 0)));
  return element(
    "article.group.panel",
    (prompt.length > 0 || group.kind === "group") && element("div.prompt", text(prompt), groupFacts(group)),
    element(
      "ol",
      distinct(episodes).map((episode) => episodeRow(episode, prompt.length, scale)),
    ),
  );
}

/** Episodes that are alike in everything share a row. */
function distinct(episodes) {
  const rows = new Map();
  for (const episode of episodes) {
    const key = JSON.stringify(episode);
    rows.set(key, { ...episode, copies: (rows.get(key)?.copies ?? 0) + 1 });
  }
  return [...rows.values()];
}

/** The untrained spans that every episode starts with. */
function sharedPrompt(episodes) {
  const spans = episodes[0]?.spans ?? [];
  const isShared = (span, index) =>
    episodes.every(({ spans: own }) => own[index]?.text === span.text && !own[index].trained);
  const end = spans.findIndex((span, index) => !isShared(span, index));
  return end < 0 ? spans : spans.slice(0, end);
}

function groupFacts({ kind, size, episodes }) {
  if (kind !== "group") return null;
  const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  const isWhole = episodes.length === size;
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  return element(
    "div.scores",
    element("span.muted", isWhole ? plural(size, "episode") : `${episodes.length} of ${plural(size, "episode")}`),
    rewards.length > 0 && element("span.muted", `mean reward ${spell(mean)}`),
    isWhole &&
      rewards.length > 1 &&
      new Set(rewards).size === 1 &&
      element("span.tag.caution", "flat: all rewards equal"),
  );
}

function episodeRow(episode, numShared, scale) {
  const note = (label, ...body) => element("div.note", element("span.tag", label), element("code", body));
  const calls = (episode.tool_calls ?? []).map((call) => {
    const result = call.result == null ? " had no result" : " → ";
    return note(
      "tool",
      element("b", call.name),
      `(${spellArguments(call.arguments)})`,
      element("span.muted", result),
      call.result,
    );
  });
  const body = element(
    "div",
    text(episode.spans.slice(numShared)),
    calls,
    episode.feedback ? note("feedback", episode.feedback) : null,
  );
  return element(episode.masked ? "li.episode.masked" : "li.episode", body, scores(episode, scale));
}

function spellArguments(given) {
  if (given === null || typeof given !== "object" || Array.isArray(given)) return JSON.stringify(given);
  return Object.entries(given)
    .map(([name, value]) => `${name}=${JSON.stringify(value)}`)
    .join(", ");
}

function text(spans) {
  const pieces = spans.map((span) => {
    const content = span.omitted
      ? element("span.omitted", `… ${plural(span.omitted, "token")} not recorded …`)
      : span.text;
    return element(span.trained ? "mark" : "span", content);
  });
  return element("div.text", element("pre", pieces));
}

function scores(episode, scale) {
  const { reward, advantage } = episode;
  return element(
    "div.scores",
    element(
      "div.verdict",
      episode.label && element("b", episode.label),
      reward !== undefined && [element("span.muted", "reward"), element("b.number.reward", spell(reward))],
      advantage != null && advantageBar(advantage, scale),
    ),
    Object.entries(episode.rewards ?? {}).map(([name, value]) =>
      element("span", element("span.muted", name), ` ${spell(value)}`),
    ),
    element("span.muted", plural(episode.trained_tokens, episode.masked ? "token" : "trained token")),
    episode.copies > 1 && element("span.tag", `${episode.copies} alike`),
    ENDINGS.has(episode.ending) && element("span.tag.caution", ENDINGS.get(episode.ending)),
    episode.masked && element("span.tag.caution", "left out of the loss"),
  );
}

function advantageBar(advantage, scale) {
  const tone = advantage > 0 ? "good" : advantage < 0 ? "bad" : "muted";
  const bar = styled(element("i"), { width: `${scale ? (50 * Math.abs(advantage)) / scale : 0}%` });
  return [
    element("span.muted", "advantage"),
    element(`b.number.${tone}`, `${advantage > 0 ? "+" : ""}${spell(advantage)}`),
    element(`span.advantage.${tone}`, bar),
  ];
}
