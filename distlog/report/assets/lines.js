const RANK_COLOURS = 8;
const MOST_KEYS = 16;
const MOST_MARKERS = 40;
const LABEL = { pixelsACharacter: 7, height: 16 };

/** An exponential moving average, corrected so that it starts at the first value. */
function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map((point) => {
    if (!Number.isFinite(point.y)) return point;
    [sum, total] = [sum * weight + point.y, total * weight + 1];
    return { ...point, smooth: sum / total };
  });
}

/** The view's lines and those of the given ranks, each with its points. */
function seriesOf(view, ranks, smoothing) {
  const ofRanks = [];
  const whole = (view.lines ?? []).map((line) => {
    const pointsOf = (values) =>
      line.x.map((x, at) => ({ x, y: values[at], span: line.spans?.[at] ?? [x, x] }));
    ranks.forEach((rank, place) => {
      if (!line.ranks?.[rank]) return;
      const points = pointsOf(line.ranks[rank]).filter((point) => point.y !== null);
      const colour = `--series-${(place % RANK_COLOURS) + 1}`;
      ofRanks.push({ name: `rank ${rank}`, colour, points, holds: line.holds, isRank: true });
    });
    const points = pointsOf(line.y);
    line.low?.forEach((low, at) => (points[at].band = [low, line.high[at]]));
    return { ...line, points };
  });
  return [...whole, ...ofRanks].map((one) =>
    smoothing && !one.holds ? { ...one, points: smoothed(one.points, smoothing) } : one,
  );
}

function tracesOf(one) {
  const x = one.points.map((point) => point.x);
  const trace = (name, value, width) => ({
    name,
    x,
    y: one.points.map(value).map((y) => (Number.isFinite(y) ? y : null)),
    mode: "lines",
    line: {
      color: one.colour,
      width,
      shape: one.holds ? "hv" : "linear",
      dash: one.dashed ? "5px,3px" : "solid",
    },
  });
  const main = trace(one.name, (point) => point.smooth ?? point.y, one.isRank ? 1.2 : 2);
  if (x.length <= MOST_MARKERS) main.mode = one.symbol ? "markers" : "lines+markers";
  main.marker = { color: one.colour, size: one.symbol ? 10 : 4, symbol: one.symbol ?? "circle" };
  const behind = [];
  if (one.low) {
    const fillcolor = colour(one.colour).replace("rgb", "rgba").replace(")", ", 0.13)");
    // A filled trace would join its edges across a gap.
    const edge = (name, at) => ({ ...trace(name, (point) => point.band[at], 0), connectgaps: true });
    behind.push(edge("lowest", 0), { ...edge("highest", 1), fill: "tonexty", fillcolor });
  }
  if (!one.isRank && one.points.some((point) => "smooth" in point)) {
    behind.push({ ...trace(`${one.name}, unsmoothed`, (point) => point.y, 1), opacity: 0.25 });
  }
  return { main, behind };
}

/** The values between two steps. A line that only passes through gives those on either side. */
function valuesIn({ x, y, line }, [low, high]) {
  const inside = y.filter((_, at) => x[at] >= low && x[at] <= high);
  const before = x.findLastIndex((step) => step !== null && step < low);
  const passes = before >= 0 && before + 1 < x.length;
  if (passes && line.shape === "hv") return [y[before], ...inside];
  return passes && !inside.length ? [y[before], y[before + 1]] : inside;
}

/** In the axis's own units, which on a log scale are powers of ten. */
function fittedRange(values, isLog, fromZero) {
  const drawn = values.filter((value) => value !== null && (!isLog || value > 0));
  if (!drawn.length) return [0, 1];
  const [low, high] = extent(isLog ? drawn.map(Math.log10) : [...drawn, ...(fromZero ? [0] : [])]);
  const margin = 0.06 * (high - low || Math.abs(high) || 1);
  return [low - margin, high + margin];
}

/** Labels stand above the plot, where they hide nothing, and in as many rows as they need. */
function marksLayout(marks, [low, high], width) {
  const rows = [];
  const shown = marks.filter(([step]) => step >= low && step <= high);
  const annotations = shown.map(([step, text, color]) => {
    const [at, length] = [((step - low) / (high - low)) * width, text.length * LABEL.pixelsACharacter];
    const xanchor = at < width / 2 ? "left" : "right";
    const [from, to] = xanchor === "left" ? [at, at + length] : [at - length, at];
    let row = rows.findIndex((taken) => taken.every(([a, b]) => to < a || from > b));
    if (row < 0) row = rows.push([]) - 1;
    rows[row].push([from, to]);
    const above = { y: 1, yref: "paper", yanchor: "bottom", yshift: row * LABEL.height };
    return { x: step, xanchor, ...above, text, font: { color }, showarrow: false, borderpad: 0 };
  });
  const shapes = shown.map(([step, , color]) => {
    const line = { color, width: 1, dash: "dot" };
    return { type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line, layer: "below" };
  });
  return { annotations, shapes, margin: { l: 8, r: 16, b: 8, t: 8 + rows.length * LABEL.height } };
}

function lineFigure(view, series, { zoom, isLog, width }) {
  const traces = series.map(tracesOf);
  // The mean comes first in the series, and is drawn last, so that no rank covers it.
  const data = [...traces.flatMap((t) => t.behind), ...traces.map((t) => t.main).reverse()];
  const marks = view.marks ?? [];
  const steps = [...data.flatMap((trace) => trace.x), ...marks.map(([step]) => step)];
  const known = steps.filter((step) => step !== null);
  const whole = known.length ? extent(known) : [0, 1];
  const [from, to] = zoom ?? whole;
  const wanted = [from, to === Infinity ? Math.max(whole[1], from) : to];
  const isLogX = view.layout.xaxis.type === "log";
  const [low, high] = isLogX ? wanted.map((x) => Math.log10(Math.max(x, 1))) : wanted;
  const margin = 0.015 * (high - low) || 0.5;
  const range = [low - margin, high + margin];
  const fromZero = !zoom && view.layout.yaxis.rangemode === "tozero";
  const values = data.flatMap((trace) => valuesIn(trace, wanted));
  const [bottom, top] = fittedRange(values, isLog, fromZero);
  const spoilt = series.flatMap((one) => one.points.filter(({ y }) => typeof y === "string"));
  if (spoilt.length) {
    const x = [...new Set(spoilt.map((point) => point.x))];
    const level = top - 0.025 * (top - bottom);
    const y = x.map(() => (isLog ? 10 ** level : level));
    const marker = { color: "--error", symbol: "x", size: 7 };
    data.push({ name: "not finite", mode: "markers", marker, x, y });
  }
  const decades = top - bottom > 2 ? { dtick: Math.ceil((top - bottom) / 8) } : {};
  const scale = isLog ? { type: "log", minorloglabels: "complete", ...decades } : { type: "linear" };
  const layout = {
    xaxis: { ...view.layout.xaxis, range },
    yaxis: { ...view.layout.yaxis, ...scale, range: [bottom, top] },
    showlegend: false,
    hovermode: false,
    ...marksLayout(marks, range, width - PIXELS_A_TICK),
  };
  return { data, layout };
}

/** Gives each name a button that hides its lines, or shows them again. */
function legendKeys(series, hidden, redraw) {
  const named = [...new Map(series.map((one) => [one.name, one])).values()];
  const keys = named.slice(0, MOST_KEYS).map(({ name, colour, dashed, symbol }) => {
    const className = `key ${symbol ? "point" : dashed ? "dashed" : "solid"}`;
    const key = element("button", { type: "button", className, style: `--hue:var(${colour})` }, name);
    key.setAttribute("aria-pressed", !hidden.has(name));
    key.onclick = () => {
      if (!hidden.delete(name)) hidden.add(name);
      key.setAttribute("aria-pressed", !hidden.has(name));
      redraw();
    };
    return key;
  });
  return named.length > MOST_KEYS ? [...keys, `and ${named.length - MOST_KEYS} more`] : keys;
}

/** Draws views that have lines, as the card's controls say. */
function lineChart(card) {
  const [plot, legend, problem] = [".plot", ".legend", ".problem"].map((s) => card.querySelector(s));
  const { steps, ranks, smoothing, log } = card.querySelector(".controls").elements;
  const readout = setUpReadout(card);
  const hidden = new Set();
  let view, series, zoomed;

  const ranksHere = () => [...new Set(view.lines?.flatMap((l) => Object.keys(l.ranks ?? {})))];

  function chosenRanks() {
    const spans = spansIn(ranks.value);
    const isChosen = (rank) => spans?.some(([low, high]) => low <= rank && rank <= high);
    const chosen = ranksHere().map(Number).filter(isChosen).sort((a, b) => a - b);
    const asked = spans?.filter(([, high]) => high < Infinity) ?? [];
    const isHere = ([low, high]) => chosen.filter((r) => low <= r && r <= high).length > high - low;
    ranks.setAttribute("aria-invalid", !spans);
    problem.textContent = spans ? "" : "Write ranks as 1 or 0-3,8, the lower one first.";
    if (!asked.every(isHere)) {
      problem.textContent =
        `This page has the lines of ${counted(ranksHere().length, "rank")}, and not all that` +
        " you asked for. `distlog metrics --rank N` draws any rank that has this metric.";
    }
    return chosen;
  }

  function drawPlot() {
    const visible = series.filter((one) => !hidden.has(one.name));
    const options = { zoom: zoomed, isLog: log.checked, width: plot.clientWidth };
    drawFigure(plot, lineFigure(view, visible, options));
    readout.describe(visible, view.layout);
  }

  function draw() {
    series = seriesOf(view, chosenRanks(), +smoothing.value);
    smoothing.nextElementSibling.textContent = (+smoothing.value).toFixed(2);
    legend.replaceChildren(...legendKeys(series, hidden, drawPlot));
    drawPlot();
  }

  steps.addEventListener("input", () => {
    const spans = spansIn(steps.value.replaceAll(",", ""));
    const isValid = spans && spans.length <= 1;
    steps.setAttribute("aria-invalid", !isValid);
    if (isValid) zoomed = spans[0];
  });
  card.querySelector(".controls").addEventListener("input", draw);
  return {
    draw,
    choose(chosen) {
      view = chosen;
      hidden.clear();
      ranks.value = spansText(view.shown_ranks ?? []);
      ranks.parentNode.hidden = !ranksHere().length;
      log.checked = view.layout.yaxis.type === "log";
    },
    zoom(range) {
      const isLogX = view.layout.xaxis.type === "log";
      zoomed = range?.map((x) => Math.max(Math.round(isLogX ? 10 ** x : x), 0));
      steps.value = zoomed?.join("-") ?? "";
      steps.setAttribute("aria-invalid", false);
    },
  };
}
