// What each run was given: its options, side by side, and the report on its data.

// These name a run, and so differ between any two.
const LABELS = new Set(["output_dir", "run_name", "logging_dir"]);

/** Every option of any run, with each run's value. */
function compareOptions(runs) {
  const options = runs.map((run) => new Map(run.options));
  return [...new Set(options.flatMap((own) => [...own.keys()]))].map((name) => {
    const values = options.map((own) => own.get(name));
    return { name, values, differs: new Set(values).size > 1 && !LABELS.has(name) };
  });
}

function showOptions(runs) {
  const [filter, differing] = [byId("option-filter"), byId("differing")];
  const rows = compareOptions(runs);

  function show() {
    const wanted = filter.value.trim().toLowerCase();
    const chosen = rows.filter((row) => row.name.toLowerCase().includes(wanted) && (row.differs || !differing.checked));
    const nothing = wanted ? "No such option." : "The runs have the same options.";
    fill(byId("option-table"), chosen.length ? optionTable(runs, chosen) : element("p.muted", nothing));
  }

  differing.checked = runs.length > 1;
  byId("differing-label").hidden = runs.length === 1;
  differing.onchange = show;
  filter.oninput = () => {
    differing.checked = runs.length > 1 && !filter.value;
    show();
  };
  show();
}

function optionTable(runs, rows) {
  const heads = ["Option", ...runs.map(runLabel)].map((head) => element("th", { scope: "col" }, head));
  const body = rows.map(({ name, values, differs }) => {
    const cells = values.map((value) =>
      element("td", value === undefined ? element("span.muted", "–") : element("code", value)),
    );
    return element(differs ? "tr.differs" : "tr", element("th", { scope: "row" }, element("code", name)), cells);
  });
  return element("table", element("thead", element("tr", heads)), element("tbody", body));
}

/** Runs with the same report share a card. */
function showData(runs) {
  const cards = [...new Set(runs.map((run) => run.data_summary))].map((summary) => {
    const names = runs.filter((run) => run.data_summary === summary).map(runLabel);
    const body = summary ? element("pre", summary) : element("p.muted", "No report on the data was recorded.");
    return element("article.card.panel", element("h3", names), body);
  });
  fill(byId("datasets"), cards);
}
