// The section of curves: which metrics lead, how the others are found, and the controls that all charts share.

// After each run's own headline, the first of these that the runs have.
const TELLING = [
  "reward",
  "rewards/accuracies",
  "rewards/margins",
  "mean_token_accuracy",
  "tools/call_frequency",
  "entropy",
  "completions/mean_length",
  "frac_reward_zero_std",
  "kl",
  "objective/kl",
  "grad_norm",
  "loss",
  "learning_rate",
  "tokens_per_second",
];
const NUM_LEADING = 6;
const WINDOWS = [1, 3, 5, 11, 21, 51, 101, 201, 501];
const WIDEST_AT_FIRST = 101;

function showCurves(runs) {
  const lines = linesByMetric(runs);
  const everything = [...lines.values()].flat();
  const last = Math.max(0, ...everything.map((line) => line.steps.at(-1)));
  const whole = [0, Math.max(last, 1)];
  let view = {
    range: whole,
    window: WINDOWS.findLast((window) => window <= Math.min(last / 10, WIDEST_AT_FIRST)) ?? 1,
    log: false,
    hidden: new Set(),
  };

  const zoom = (from = 0, to = whole[1]) => change({ range: from < to ? [from, to] : view.range });
  const charts = new Map([...lines].map(([metric, own]) => [metric, new Chart(metric, own, zoom)]));
  const drawVisible = watch([...charts.values()], (chart) => chart.draw(view));

  function change(changes) {
    view = { ...view, ...changes };
    showView(view, whole);
    drawVisible();
  }

  const leading = [...new Set([...runs.map((run) => run.headline), ...TELLING])].filter((metric) => charts.has(metric));
  leading.splice(NUM_LEADING);
  fill(
    byId("leading"),
    leading.map((metric) => charts.get(metric).figure),
  );
  offerOthers(
    [...charts.values()].filter((chart) => !leading.includes(chart.metric)),
    charts.size,
  );
  showLegend(runs, (hidden) => change({ hidden }));

  byId("smoothing").max = Math.max(
    1,
    WINDOWS.findLastIndex((window) => window <= last / 2),
  );
  byId("smoothing").oninput = ({ target }) => change({ window: WINDOWS[target.value] });
  byId("from").onchange = byId("to").onchange = () =>
    zoom(Number(byId("from").value), Number(byId("to").value || whole[1]));
  byId("reset").onclick = () => zoom();
  byId("log").onchange = ({ target }) => change({ log: target.checked });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => change({}));
  showView(view, whole);
  for (const metric of leading) charts.get(metric).draw(view);
}

function linesByMetric(runs) {
  const lines = new Map();
  for (const run of runs) {
    for (const { metric, split, steps, values } of [...run.curves, ...run.evals]) {
      lines.set(metric, [...(lines.get(metric) ?? []), { run, split, steps: steps ?? run.steps, values }]);
    }
  }
  return lines;
}

/** Draws each chart as it nears the screen, and returns a function that draws those that are there now. */
function watch(charts, draw) {
  const visible = new Set();
  for (const chart of charts) {
    const track = (entries) =>
      entries.at(-1).isIntersecting ? visible.add(chart) && draw(chart) : visible.delete(chart);
    new IntersectionObserver(track, { rootMargin: "400px" }).observe(chart.figure);
  }
  return () => visible.forEach(draw);
}

function showView({ range, window, log }, whole) {
  [byId("from").value, byId("to").value] = range;
  byId("reset").disabled = range.every((step, index) => step === whole[index]);
  byId("log").checked = log;
  byId("smoothing").value = WINDOWS.indexOf(window);
  byId("smoothing").ariaValueText = byId("smoothing-value").value = window > 1 ? `${window} steps` : "none";
}

function showLegend(runs, onChange) {
  const onchange = () => onChange(new Set(runs.filter((_, index) => !boxes[index].checked)));
  const boxes = runs.map(() => element("input", { type: "checkbox", checked: true, onchange }));
  const labels = runs.map((run, index) => colored(element("label", boxes[index], run.name), run.color));
  fill(byId("legend"), runs.length > 1 && labels);
}

/** The charts that do not lead appear by a filter, or by family: the part of a name before its slash. */
function offerOthers(charts, numMetrics) {
  const filter = byId("metric-filter");
  const familyOf = ({ metric }) => (metric.includes("/") ? metric.split("/")[0] : "general");
  const show = (chosen, pressed) => {
    for (const button of buttons) button.ariaPressed = button === pressed;
    fill(
      byId("others"),
      chosen.map((chart) => chart.figure),
    );
    fill(byId("no-curves"), filter.value.trim() !== "" && chosen.length === 0 && "No other metric has such a name.");
  };
  const offer = (name, members) => {
    const onclick = ({ currentTarget: button }) => {
      filter.value = "";
      button.ariaPressed === "true" ? show([]) : show(members, button);
    };
    return element("button", { type: "button", ariaPressed: false, onclick }, `${name} ${members.length}`);
  };
  charts.sort((one, other) => one.metric.localeCompare(other.metric));
  const families = [...new Set(charts.map(familyOf))].sort();
  const buttons = [
    offer("all", charts),
    ...families.map((family) =>
      offer(
        family,
        charts.filter((chart) => familyOf(chart) === family),
      ),
    ),
  ];
  filter.oninput = () => {
    const wanted = filter.value.trim().toLowerCase();
    show(wanted ? charts.filter((chart) => chart.metric.toLowerCase().includes(wanted)) : []);
  };
  fill(byId("families"), buttons);
  byId("finder").hidden = charts.length === 0;
  fill(byId("no-curves"), numMetrics === 0 && "No step has been recorded yet.");
}
