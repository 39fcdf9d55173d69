const PIXELS_A_TICK = 80;

/** A variable of the style sheet, as the colour that it has in the present theme. */
function colour(name) {
  const probe = document.body.appendChild(element("span", { style: `color: var(${name})` }));
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

function extent(values) {
  const widened = ([low, high], value) => [Math.min(low, value), Math.max(high, value)];
  return values.reduce(widened, [Infinity, -Infinity]);
}

/** Plotly would put ticks between two steps or ranks, and then round their labels. */
function wholeTicks([low, high], width) {
  const least = Math.max(((high - low) * PIXELS_A_TICK) / width, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  return { tick0: 0, dtick: power * [1, 2, 5, 10].find((times) => power * times >= least) };
}

function drawFigure(plot, figure) {
  const known = {};
  const painted = (key, value) => (key === "color" ? (known[value] ??= colour(value)) : value);
  const { data, layout } = JSON.parse(JSON.stringify(figure), painted);
  const [ink, soft, rule, card] = ["--ink", "--soft", "--rule", "--card"].map(colour);
  const axis = { gridcolor: rule, zerolinecolor: rule, linecolor: rule, automargin: true };
  for (const { title } of [layout.xaxis, layout.yaxis]) {
    Object.assign(title, { standoff: 8, font: { size: 12 } });
  }
  const places = layout.xaxis.range ?? data.flatMap((trace) => trace.x);
  const isCounted = layout.xaxis.tickformat === ",d" && places.every(Number.isFinite);
  const ticks = isCounted && places.length ? wholeTicks(extent(places), plot.clientWidth) : {};
  const themed = {
    hovermode: "x unified",
    margin: { l: 8, r: 16, t: 8, b: 8 },
    ...layout,
    width: plot.clientWidth,
    height: plot.clientHeight,
    xaxis: { ...axis, showgrid: false, zeroline: false, ...ticks, ...layout.xaxis },
    yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 4, ...layout.yaxis },
    font: { family: getComputedStyle(plot).fontFamily, size: 12, color: soft },
    paper_bgcolor: card,
    plot_bgcolor: card,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: card, bordercolor: rule, font: { color: ink }, namelength: -1 },
    barcornerradius: 2,
  };
  const unwanted = ["displayModeBar", "typesetMath", "doubleClick", "showTips"];
  Plotly.react(plot, data, themed, Object.fromEntries(unwanted.map((name) => [name, false])));
}

/** Draws views that have Plotly's own data, such as bars. */
function plainChart(card) {
  let view, range;
  const draw = () => {
    const layout = { ...view.layout, xaxis: { ...view.layout.xaxis, ...(range && { range }) } };
    drawFigure(card.querySelector(".plot"), { data: view.data, layout });
  };
  return {
    draw,
    choose: (chosen) => ([view, range] = [chosen, null]),
    zoom: (wanted) => (range = wanted),
  };
}

function setUpChart(card) {
  const { views, caption } = dataOf(card);
  const plot = card.querySelector(".plot");
  const chart = card.querySelector(".frame.lined") ? lineChart(card) : plainChart(card);
  const show = (index) => {
    card.querySelector("figcaption").textContent = views[index].caption || caption;
    chart.choose(views[index]);
    chart.draw();
  };
  const zoom = (range) => {
    chart.zoom(range);
    chart.draw();
  };
  onSwitch(card, show);
  show(0);
  plot.on("plotly_doubleclick", () => zoom(null));
  plot.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoom(plot.layout.xaxis.range);
  });
  // Plotly would take a swipe for a zoom, and the page would not scroll.
  plot.addEventListener("touchstart", (e) => e.stopPropagation(), { capture: true, passive: true });
  new ResizeObserver(() => {
    if (plot.clientWidth && plot.clientWidth !== plot.layout.width) chart.draw();
  }).observe(plot);
  document.addEventListener("theme", chart.draw);
}

function setUpMap(card) {
  const layers = card.querySelectorAll("table");
  onSwitch(card, (chosen) => layers.forEach((layer, index) => (layer.hidden = index !== chosen)));
}
