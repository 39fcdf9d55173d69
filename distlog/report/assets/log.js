const LINES_A_PAGE = 200;

/** The ranks that are in both sets of spans, one by one. */
function* commonRanks(spans, others) {
  for (const [low, high] of spans) {
    for (const [from, to] of others) {
      for (let rank = Math.max(low, from); rank <= Math.min(high, to); rank++) yield rank;
    }
  }
}

/** The line with the time at which the first of these ranks wrote it, or null if none did. */
function asWrittenBy(line, spans) {
  let delay = Infinity;
  for (const rank of commonRanks(line.spans, spans)) {
    delay = Math.min(delay, line.delays[rank] ?? 0);
    if (!delay) return line;
  }
  return delay === Infinity ? null : { ...line, us: line.us + delay };
}

function highlighted(text, wanted) {
  if (!wanted) return [text];
  const pattern = new RegExp(`(${wanted.replace(/[^\w\s]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, at) => (at % 2 ? element("mark", {}, part) : part));
}

/** With `showAround`, the line's time is a button that calls it. */
function logLine(line, wanted, showAround) {
  const tone = line.levelno >= 40 ? "error" : line.levelno >= 30 ? "warning" : "";
  const part = (className, ...content) => element("span", { className }, ...content);
  const ranks = part("ranks", line.ranks || "launcher");
  ranks.title = line.ranks;
  const clock = new Date(line.us / 1000 + line.zone * 1000).toISOString().slice(-13, -1);
  const button = { type: "button", title: "Show the lines around it", onclick: showAround };
  button.tabIndex = -1; // the arrow keys reach it, so that Tab leaves the log at once
  return element(
    "div",
    { className: `line ${tone}` },
    part("clock", showAround ? element("button", button, clock) : clock),
    ranks,
    part("step", line.step === null ? "" : `step ${line.step}`),
    part("level", line.level),
    part("text", ...highlighted(line.text, wanted)),
  );
}

function setUpLog(card) {
  const block = dataOf(card);
  const lines = block.lines.map((fields) => {
    const [number, us, zone, attempt, ranks, step, level, levelno, text, delays] = fields;
    const spans = spansIn(ranks) ?? [];
    return { number, us, zone, attempt, ranks, step, level, levelno, text, delays, spans };
  });
  const box = card.querySelector(".lines");
  const [landing, caveat] = card.querySelectorAll(".note");
  const controls = [...card.querySelectorAll("[name]")];
  const [text, ranks, level, step] = controls;
  const isFiltered = () => text.value || spansIn(ranks.value)?.length || +level.value;
  const divider = (words) => element("div", { className: "divider" }, words);
  let found = [];
  let sought = null; // the number of the line that the reader was led to

  const pages = pager(LINES_A_PAGE, (page, previous) => {
    box.replaceChildren(...(page.length ? [] : [divider("No line matches.")]));
    for (const line of page) {
      const missing = line.number - (previous?.number ?? 0) - 1;
      if (missing && !isFiltered()) box.append(divider(`${counted(missing, "line")} left out`));
      if (block.attempts > 1 && (line === page[0] || line.attempt !== previous.attempt)) {
        box.append(divider(`attempt ${line.attempt}`));
      }
      box.append(logLine(line, text.value, isFiltered() ? () => visit(showAround, line) : null));
      box.lastChild.classList.toggle("sought", line.number === sought);
      previous = line;
    }
    box.querySelector("button")?.setAttribute("tabindex", 0);
    box.scrollTop = 0;
  });

  function status(amount) {
    const absent = block.total - lines.length;
    if (!isFiltered()) {
      return counted(amount, "line") + (absent ? ` kept, of ${thousands(block.total)}` : "");
    }
    const unsearched = `. Not searched: ${counted(absent, "line")} that this report leaves out.`;
    return counted(amount, "matching line") + (absent ? unsearched : "");
  }

  function hasOwnTimes(spans) {
    const timed = block.timed_ranks.map((rank) => [rank, rank]);
    const asked = spans.reduce((sum, [low, high]) => sum + high - low + 1, 0);
    return !timed.length || [...commonRanks(timed, spans)].length === asked;
  }

  function show() {
    const [wanted, spans] = [text.value.toLowerCase(), spansIn(ranks.value)];
    sought = null;
    tell("");
    ranks.setAttribute("aria-invalid", !spans);
    caveat.hidden = !spans || hasOwnTimes(spans);
    if (!spans) return pages.show([], () => "Write ranks as 1 or 0-3,8, the lower one first.");
    found = lines.filter(
      (line) =>
        (!+level.value || line.levelno >= +level.value) && line.text.toLowerCase().includes(wanted),
    );
    if (spans.length) {
      found = found.map((line) => asWrittenBy(line, spans)).filter(Boolean);
      found.sort((a, b) => a.attempt - b.attempt || a.us - b.us);
    }
    pages.show(found, status);
  }

  function tell(words) {
    [landing.textContent, landing.hidden] = [words, !words];
  }

  function filterBy(chosenRanks) {
    [text.value, ranks.value, level.value, step.value] = ["", chosenRanks, "0", ""];
    show();
  }

  function leadTo({ number }) {
    sought = number;
    pages.centre(found.findIndex((line) => line.number === number));
    const { offsetTop, offsetHeight } = box.querySelector(".sought");
    box.scrollTop = offsetTop - Math.max((box.clientHeight - offsetHeight) / 2, 0);
  }

  function showAround(line) {
    filterBy("");
    leadTo(line);
  }

  /** Leads to the first line of a step, in the last attempt that made it, or else to the nearest. */
  function goToStep(wanted, among = found) {
    const stepped = among.filter((line) => line.step !== null);
    if (!stepped.length) return tell("None of these lines has a step.");
    const distance = (line) => Math.abs(line.step - wanted);
    const isBetter = (a, b) => (distance(b) - distance(a) || a.attempt - b.attempt) > 0;
    const best = stepped.reduce((kept, line) => (isBetter(line, kept) ? line : kept));
    leadTo(best);
    if (distance(best)) tell(`No line here is of step ${wanted}. The nearest is of step ${best.step}.`);
  }

  function followControls() {
    show();
    const typed = step.value.replaceAll(",", "").trim();
    step.setAttribute("aria-invalid", !/^\d*$/.test(typed));
    if (/^\d+$/.test(typed)) goToStep(+typed);
  }

  /** Leads to how a finding's ranks ended, or else to all ranks' lines at its step. */
  function showFinding({ dataset }) {
    const inAttempt = () => found.filter((line) => line.attempt === +dataset.attempt);
    filterBy(dataset.ranks ?? "");
    const own = dataset.ranks ? inAttempt() : [];
    const last = own.findLast((line) => line.levelno >= 40) ?? own.at(-1);
    // A line that stands alone is shown among the other ranks'.
    if (last) return (own.length > 1 ? leadTo : showAround)(last);
    filterBy("");
    const others = inAttempt().length ? inAttempt() : found;
    if (dataset.step && others.some((line) => line.step !== null)) goToStep(+dataset.step, others);
    else if (others.length) leadTo(others.at(-1));
    if (dataset.ranks) {
      const whose = `${/[-,]/.test(dataset.ranks) ? "ranks" : "rank"} ${dataset.ranks}`;
      const where = block.attempts > 1 ? ` in attempt ${dataset.attempt}` : "";
      const holder = block.total > lines.length ? "This report" : "The log";
      tell(`${holder} has no line of ${whose}${where}. These are the other lines.`);
    }
  }

  // The browser's history keeps what the reader looks at, so that Back returns to it.
  const state = () => ({
    values: controls.map((control) => control.value),
    start: pages.start(),
    scrolled: box.scrollTop,
    sought,
  });
  const remember = () => history.replaceState(state(), "");

  function recall() {
    const earlier = history.state;
    if (!earlier) return remember();
    controls.forEach((control, at) => (control.value = earlier.values[at]));
    show();
    sought = earlier.sought;
    pages.go(earlier.start);
    box.scrollTop = earlier.scrolled;
  }

  function visit(lead, target) {
    remember();
    history.pushState(null, "", "#log");
    lead(target);
    remember();
    box.focus({ preventScroll: true });
  }

  for (const link of document.querySelectorAll(".to-log")) {
    link.hidden = false;
    link.onclick = (event) => {
      event.preventDefault();
      visit(showFinding, link);
      card.closest("section").scrollIntoView();
    };
  }
  box.addEventListener("keydown", (event) => {
    const sibling = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!sibling || event.target === box) return;
    const buttons = [...box.querySelectorAll("button")];
    const next = buttons[buttons.indexOf(event.target) + sibling] ?? event.target;
    [event.target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
    event.preventDefault();
  });
  card.querySelector(".filters").addEventListener("input", () => {
    followControls();
    remember();
  });
  pages.bar.addEventListener("click", remember);
  addEventListener("popstate", recall);
  box.before(pages.bar);
  show();
  recall();
}
