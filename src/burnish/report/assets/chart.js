// One metric's chart, drawn by uPlot. It is told what to show by a view that all charts share.

const PLOT_HEIGHT = 168;
const SCHEDULES = new Set(["learning_rate", "epoch"]); // no noise to smooth
const WHOLE_STEPS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((first) => first * 10 ** power)).flat();

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

class Chart {
  /** A line is `{ run, split, steps, values }`, where only evaluations have a split. */
  constructor(metric, lines, onZoom) {
    Object.assign(this, { metric, lines, onZoom });
    this.caption = element("figcaption");
    this.tooltip = element("div.tooltip.panel", { role: "status" });
    this.box = element("div.plot", { tabIndex: 0, role: "img", ariaLabel: `${metric} by step. Arrow keys read it.` });
    this.box.onkeydown = (event) => this.walk(event);
    this.box.onblur = () => this.plot?.setCursor({ left: -10, top: -10 });
    this.box.ondblclick = () => onZoom();
    this.figure = element("figure.chart.panel", this.caption, this.box, this.tooltip);
    fill(this.caption, element("h3", metric));
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.box);
  }

  size() {
    return { width: this.box.clientWidth || this.plot?.width || 0, height: PLOT_HEIGHT };
  }

  draw(view) {
    if (view === this.view) return;
    this.view = view;
    this.shown = this.lines.filter((line) => !view.hidden.has(line.run)).map((line) => this.smoothed(line));
    const isLog = view.log && this.shown.every((line) => line.values.every((value) => value > 0));
    fill(
      this.caption,
      element("h3", this.metric, view.log && !isLog && element("span.muted", " (linear)")),
      this.shown.map((line) => this.key(line, [line.split && `${line.split} `, spell(line.drawn.at(-1))], ".number")),
    );
    // The values as recorded go first, so that every average is drawn over them.
    const layers = [
      ...this.shown.filter((line) => line.isSmoothed).map((line) => [line, line.values, true]),
      ...this.shown.map((line) => [line, line.drawn, false]),
    ];
    const data = layers.length ? uPlot.join(layers.map(([line, values]) => [line.steps, values])) : [[]];
    this.plot?.destroy();
    this.plot = new uPlot(
      this.options(
        layers.map(([line, , isFaint]) => stroke(line, isFaint)),
        isLog,
      ),
      data,
      this.box,
    );
  }

  smoothed(line) {
    const isSmoothed = this.view.window > 1 && !line.split && !SCHEDULES.has(this.metric);
    return { ...line, isSmoothed, drawn: isSmoothed ? smooth(line.steps, line.values, this.view.window) : line.values };
  }

  key(line, text, classes = "") {
    const selector = `span.keyed${line.split ? ".hollow" : ""}${classes}`;
    return colored(element(selector, { title: line.run.name }, text), line.run.color);
  }

  options(series, isLog) {
    const axis = {
      stroke: themed("--muted"),
      font: `11px ${themed("--sans")}`,
      ticks: { show: false },
      values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : spell(tick, 6))),
    };
    const width = (_, labels) => 14 + 6.5 * Math.max(4, ...(labels ?? []).map((label) => label.length));
    return {
      ...this.size(),
      padding: [10, 22, 0, 0],
      legend: { show: false },
      series: [{}, ...series],
      scales: { x: { time: false, range: () => this.view.range }, y: { distr: isLog ? 3 : 1 } },
      axes: [
        { ...axis, size: 24, space: 60, incrs: WHOLE_STEPS, grid: { show: false } },
        { ...axis, size: width, space: 28, grid: { stroke: themed("--grid"), width: 1 } },
      ],
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 4 },
        // A chart that is read by keyboard ignores a mouse that the page has scrolled under.
        sync: {
          key: "steps",
          filters: { pub: (type) => type === "mousemove", sub: () => !this.box.matches(":focus-visible") },
        },
      },
      hooks: {
        drawAxes: [(plot) => this.markEvents(plot)],
        setCursor: [(plot) => this.read(plot)],
        setSelect: [(plot) => this.select(plot)],
      },
    };
  }

  select(plot) {
    const { left, width } = plot.select;
    const [from, to] = [left, left + width].map((position) => plot.posToVal(position, "x"));
    // A zoom replaces the plot, which must first finish with the event, or it goes on listening to the mouse.
    if (width > 0) queueMicrotask(() => this.onZoom(Math.floor(from), Math.ceil(to)));
  }

  /** A dotted upright line where a run was resumed, and a triangle where it was warned. */
  markEvents(plot) {
    const { ctx, bbox } = plot;
    const unit = uPlot.pxRatio;
    const [from, to] = this.view.range;
    const places = (steps) =>
      steps.filter((step) => from <= step && step <= to).map((step) => plot.valToPos(step, "x", true));
    ctx.save();
    ctx.setLineDash([unit, 3 * unit]);
    ctx.lineWidth = unit;
    for (const run of new Set(this.shown.map((line) => line.run))) {
      ctx.strokeStyle = ctx.fillStyle = themed(run.color);
      for (const x of places(run.resumed_at)) ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
      for (const x of places(run.warnings.filter((warning) => warning.kind).flatMap((warning) => warning.steps))) {
        ctx.fill(new Path2D(`M${x} ${bbox.top - 2 * unit}l${-4 * unit} ${-6 * unit}h${8 * unit}z`));
      }
    }
    ctx.restore();
  }

  /** The cursor moves in every chart at once, and only the one in use gets a tooltip. */
  read(plot) {
    const { idx, left } = plot.cursor;
    if (idx == null || !this.box.matches(":hover, :focus-visible")) return void fill(this.tooltip);
    const step = plot.data[0][idx];
    const rows = this.shown
      .filter((line) => line.steps[0] <= step && step <= line.steps.at(-1))
      .map((line) => {
        const index = nearest(line.steps, step);
        return element(
          "p",
          this.key(line, [line.run.name, line.split && ` ${line.split}`]),
          line.steps[index] !== step && element("span.muted.number", `at ${count(line.steps[index])}`),
          element("b.number", spell(line.values[index], 4)),
          line.isSmoothed && element("span.muted.number", `mean ${spell(line.drawn[index], 4)}`),
        );
      });
    fill(this.tooltip, element("p.muted", `Step ${count(step)}`), rows);
    const isLeft = left > plot.over.clientWidth / 2;
    styled(this.tooltip, { left: isLeft ? "8px" : "auto", right: isLeft ? "auto" : "8px" });
  }

  walk(event) {
    const stride = event.shiftKey ? 10 : 1;
    const move = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[event.key];
    const steps = this.plot?.data[0];
    if (!move || !steps?.length || event.altKey || event.metaKey) return;
    event.preventDefault();
    const [first, last] = this.view.range.map((step) => nearest(steps, step));
    const index = Math.min(Math.max((this.plot.cursor.idx ?? last + 1) + move, first), last);
    this.plot.setCursor({ left: this.plot.valToPos(steps[index], "x"), top: 1 });
  }
}

function stroke(line, isFaint) {
  const color = themed(line.run.color);
  const opacity = line.steps.length > 1000 ? "20" : "40"; // in hex; a dense line covers itself
  if (isFaint) return { stroke: color + opacity, width: 1, spanGaps: true, points: { show: false } };
  const hasPoints = line.split ? line.steps.length <= 60 : line.steps.length === 1;
  return {
    stroke: color,
    width: line.split ? 1 : 1.75,
    dash: line.split ? [4 * uPlot.pxRatio, 3 * uPlot.pxRatio] : [],
    spanGaps: true,
    points: { show: hasPoints, size: 7, width: 1.5, fill: line.split ? themed("--panel") : color },
  };
}
