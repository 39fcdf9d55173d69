/** A variable of the style sheet, as the colour that it has in the present theme. */
function colour(name) {
  const probe = document.body.appendChild(element("span", { style: `color: var(${name})` }));
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

function drawChart(plot, view) {
  const painted = (key, value) => (key === "color" || key === "bgcolor" ? colour(value) : value);
  const { data, layout } = JSON.parse(JSON.stringify(view), painted);
  const [ink, soft, rule, card] = ["--ink", "--soft", "--rule", "--card"].map(colour);
  const axis = { gridcolor: rule, zerolinecolor: rule, linecolor: rule, automargin: true };
  for (const { title } of [layout.xaxis, layout.yaxis]) {
    Object.assign(title, { standoff: 8, font: { size: 12 } });
  }
  const themed = {
    ...layout,
    xaxis: { ...axis, showgrid: false, zeroline: false, ...layout.xaxis },
    yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 4, ...layout.yaxis },
    font: { family: getComputedStyle(plot).fontFamily, size: 12, color: soft },
    paper_bgcolor: card,
    plot_bgcolor: card,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: card, bordercolor: rule, font: { color: ink }, namelength: -1 },
    barcornerradius: 2,
  };
  Plotly.react(plot, data, themed, { displayModeBar: false, responsive: true, typesetMath: false });
}

function setUpChart(card) {
  const { views, caption } = dataOf(card);
  let shown = 0;
  const draw = () => {
    card.querySelector("figcaption").textContent = views[shown].caption || caption;
    drawChart(card.querySelector(".plot"), views[shown]);
  };
  onSwitch(card, (index) => {
    shown = index;
    draw();
  });
  document.addEventListener("theme", draw);
  draw();
}

function setUpMap(card) {
  const layers = card.querySelectorAll("table");
  onSwitch(card, (chosen) => layers.forEach((layer, index) => (layer.hidden = index !== chosen)));
}
