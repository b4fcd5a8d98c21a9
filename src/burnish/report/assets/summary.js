// The top of the page: what went wrong, and a card for each run.

const NUM_STEPS_NAMED = 5;
const NUM_OPTIONS_NAMED = 4; // if more differ, the table of options shows them better

function showWarnings(runs) {
  const all = runs.flatMap((run) => run.warnings.map((warning) => ({ ...warning, run })));
  const troubles = all.filter((warning) => warning.kind).map(trouble);
  const others = all.filter((warning) => !warning.kind).map(notice);
  const summary = element("summary", plural(others.length, troubles.length ? "other warning" : "warning"));
  const notices = element("details.notices.panel", { open: others.length <= 2 }, summary, element("ul", others));
  fill(byId("warnings"), troubles, others.length > 0 && notices);
}

/** A sign that a run is going nowhere. Its message opens with the diagnosis, up to a colon or a full stop. */
function trouble(warning) {
  const [, diagnosis, rest] = warning.message.match(/^(.*?[:.](?=\s)|.*)([^]*)$/);
  return element("article.warning", element("p", element("b", diagnosis), rest), origin(warning));
}

const notice = (warning) => element("li", element("p", warning.message), origin(warning));

function origin({ run, steps }) {
  const unnamed = steps.length - NUM_STEPS_NAMED;
  const named = steps.slice(0, NUM_STEPS_NAMED).join(", ") + (unnamed > 0 ? ` and ${count(unnamed)} more` : "");
  const when = steps.some(Boolean) ? `step${steps.length > 1 ? "s" : ""} ${named}` : "before the first step";
  return element("span.origin", runLabel(run), ` · ${when}`);
}

function showCards(runs) {
  const differing = compareOptions(runs).filter((option) => option.differs);
  const named = differing.length <= NUM_OPTIONS_NAMED ? differing : [];
  const tags = (index) =>
    named.map(({ name, values }) => element("li.tag", `${name} `, element("b", values[index] ?? "–")));
  fill(
    byId("cards"),
    runs.map((run, index) => card(run, tags(index))),
  );
}

function card(run, tags) {
  // A process that is killed cannot say so.
  const status = run.status === "running" ? "running or killed" : run.status;
  const started = new Date(run.started).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
  const resumed = run.resumed_at.length > 0 && `resumed at step ${run.resumed_at.join(", ")}`;
  return element(
    "article.card.panel",
    element("div", element("h2", runLabel(run)), element(`span.tag${status === "finished" ? "" : ".caution"}`, status)),
    element("p.muted", [run.trainer, run.model, started, resumed].filter(Boolean).join(" · ")),
    element("dl", figures(run)),
    tags.length > 0 && element("ul", { ariaLabel: "Options that differ" }, tags),
  );
}

function figures(run) {
  const figure = (name, title, ...value) => element("div", { title }, element("dt", name), element("dd.number", value));
  const change = (first, last) => [first != null && element("span.muted", `${spell(first)} → `), spell(last)];
  const { ends, steps } = run;
  const done = steps.at(-1) ?? 0;
  const evaluations = run.evals
    .filter((line) => line.metric === run.headline)
    .map(({ split, steps, values }) => {
      const title = `From step ${count(steps[0])} to step ${count(steps.at(-1))}`;
      return figure(`${split} ${run.headline}`, title, change(values.length > 1 ? values[0] : null, values.at(-1)));
    });
  return [
    ends &&
      figure(
        run.headline,
        `Means over the first and the last ${plural(ends.count, "step")}`,
        change(ends.first, ends.last),
      ),
    evaluations,
    figure("steps", "", count(done), done < run.max_steps && element("span.muted", ` of ${count(run.max_steps)}`)),
    run.elapsed > 0 && [
      figure("time", "", duration(run.elapsed)),
      figure("tokens/s", `${plural(run.tokens, "token")} over the whole time`, spell(run.tokens / run.elapsed)),
    ],
  ];
}
