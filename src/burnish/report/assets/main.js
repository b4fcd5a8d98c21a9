// Unpacks the runs and fills in each section.

const runs = (await unpack("runs")).map((run, index) => ({ ...run, color: seriesColor(index) }));
document.title = `${runs.map((run) => run.name).join(", ")} · burnish report`;
for (const show of [showWarnings, showCards, showCurves, showTime, showOptions, showData]) show(runs);
await showSamples(runs);
document.querySelector("main").ariaBusy = false;
