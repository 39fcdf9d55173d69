const MOST_RANKS_READ = 10;

/** The points of a series at a step. A restart may have made that step twice. */
function pointsAt({ points, holds }, step) {
  const covering = points.filter(({ x, span }) => x !== null && span[0] <= step && step <= span[1]);
  if (covering.length || !holds || !(step < points.at(-1)?.x)) return covering;
  const earlier = points.findLast((point) => point.x < step);
  return earlier ? [{ ...earlier, span: [step, step] }] : [];
}

/** Shows the values at the step under the pointer, or at the one that the arrow keys reach. */
function setUpReadout(card) {
  const [plot, box, cursor] = [".plot", ".readout", ".cursor"].map((s) => card.querySelector(s));
  const area = () => plot.querySelector(".nsewdrag").getBoundingClientRect();
  let series, layout;
  let current = null;

  function valueText(value, digits = 15) {
    if (!Number.isFinite(value)) return value ?? "none";
    if (layout.yaxis.tickformat?.endsWith("%")) return `${+(value * 100).toPrecision(4)}%`;
    const isPlain = !value || (Math.abs(value) >= 1e-4 && Math.abs(value) < 1e15);
    if (!isPlain) return (+value.toPrecision(digits)).toExponential();
    const most = Math.max(digits, Math.ceil(Math.log10(Math.abs(value) + 1)));
    return value.toLocaleString("en-US", { maximumSignificantDigits: most });
  }

  function spanText([first, last]) {
    const along = layout.xaxis.title.text;
    if (first === last) return `${along} ${thousands(first)}`;
    return `mean of ${along}s ${thousands(first)}–${thousands(last)}`;
  }

  /** From 0 at the left edge of the plot to 1 at its right. */
  function placeOf(step) {
    const [low, high] = plot.layout.xaxis.range;
    return ((layout.xaxis.type === "log" ? Math.log10(step) : step) - low) / (high - low);
  }

  function visibleSteps() {
    const steps = new Set(series.flatMap((one) => one.points.map((point) => point.x)));
    const isVisible = (step) => step !== null && placeOf(step) >= 0 && placeOf(step) <= 1;
    return [...steps].filter(isVisible).sort((a, b) => a - b);
  }

  function row({ one, point }, heading) {
    const notes = [
      "smooth" in point && `smoothed ${valueText(point.smooth, 5)}`,
      point.band?.[0] < point.band?.[1] && point.band.map((edge) => valueText(edge)).join(" to "),
      spanText(point.span) !== heading && spanText(point.span),
    ].filter(Boolean);
    const name = element("span", { className: "key", style: `--hue:var(${one.colour})` }, one.name);
    const note = notes.length ? [" ", element("small", {}, `(${notes.join("; ")})`)] : [];
    return element("div", {}, name, " ", element("b", {}, valueText(point.y)), ...note);
  }

  /** Of many ranks, it names those nearest to `level`. */
  function show(step, level = plot.layout.yaxis.range[1]) {
    current = step ?? null;
    const found = series.flatMap((one) => pointsAt(one, step).map((point) => ({ one, point })));
    box.hidden = cursor.hidden = current === null || !found.length;
    if (box.hidden) return;
    const target = plot.layout.yaxis.type === "log" ? 10 ** level : level;
    const distance = ({ point }) => Math.abs((point.smooth ?? point.y) - target) || 0;
    const ofRanks = found.filter(({ one }) => one.isRank).sort((a, b) => distance(a) - distance(b));
    const furthest = new Set(ofRanks.slice(MOST_RANKS_READ));
    const heading = spanText(found[0].point.span);
    const rows = found.filter((item) => !furthest.has(item)).map((item) => row(item, heading));
    box.replaceChildren(element("p", {}, heading), ...rows);
    const [inner, outer] = [area(), plot.getBoundingClientRect()];
    const left = inner.left - outer.left + placeOf(step) * inner.width;
    const top = inner.top - outer.top;
    Object.assign(cursor.style, { left: `${left}px`, top: `${top}px`, height: `${inner.height}px` });
    const beside = placeOf(step) < 0.5 ? left + 12 : left - 12 - box.offsetWidth;
    box.style.left = `${Math.max(Math.min(beside, outer.width - box.offsetWidth), 0)}px`;
  }

  function point({ clientX, clientY }) {
    const { left, bottom, width, height } = area();
    const distance = (step) => Math.abs(placeOf(step) - (clientX - left) / width);
    const [low, high] = plot.layout.yaxis.range;
    const [nearest] = visibleSteps().sort((a, b) => distance(a) - distance(b));
    show(nearest, low + ((bottom - clientY) / height) * (high - low));
  }

  plot.addEventListener("mousemove", point); // a tap sends one too
  for (const name of ["mouseleave", "blur"]) plot.addEventListener(name, () => show(null));
  plot.addEventListener("keydown", (event) => {
    const steps = visibleSteps();
    const at = steps.indexOf(current);
    const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: steps.length - 1 };
    if (event.key === "Escape") show(null);
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    show(steps[Math.min(Math.max(moves[event.key], 0), steps.length - 1)]);
  });
  return {
    describe(...drawn) {
      [series, layout] = drawn;
      show(null);
    },
  };
}
