const LINES_A_PAGE = 200;

/** "0-3,8" as [[0, 3], [8, 8]], or null if the text is no set of ranks. */
function rankSpans(text) {
  const parts = text.replace(/\s*-\s*/g, "-").split(/[,\s[\]]+/).filter(Boolean);
  const matches = parts.map((part) => /^(\d+)(?:-(\d*))?$/.exec(part));
  if (matches.includes(null)) return null;
  const spans = matches.map(([, low, high]) => [+low, high === "" ? Infinity : +(high ?? low)]);
  return spans.every(([low, high]) => low <= high) ? spans : null;
}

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
    const spans = rankSpans(ranks) ?? [];
    return { number, us, zone, attempt, ranks, step, level, levelno, text, delays, spans };
  });
  const box = card.querySelector(".lines");
  const caveat = card.querySelector(".note");
  const [text, ranks, level] = card.querySelectorAll("[name]");
  const isFiltered = () => text.value || rankSpans(ranks.value)?.length || +level.value;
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
      box.append(logLine(line, text.value, isFiltered() ? () => showAround(line) : null));
      box.lastChild.classList.toggle("sought", line.number === sought);
      previous = line;
    }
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
    const [wanted, spans] = [text.value.toLowerCase(), rankSpans(ranks.value)];
    sought = null;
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

  function filterBy(chosenRanks) {
    [text.value, ranks.value, level.value] = ["", chosenRanks, "0"];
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
    box.focus({ preventScroll: true });
  }

  /** Leads to how these ranks ended. A line that stands alone is shown among the other ranks'. */
  function showEnd(link) {
    filterBy(link.dataset.ranks);
    const own = found.filter((line) => line.attempt === +link.dataset.attempt);
    const last = own.findLast((line) => line.levelno >= 40) ?? own.at(-1);
    if (last) (own.length > 1 ? leadTo : showAround)(last);
  }

  for (const link of document.querySelectorAll(".to-log")) {
    link.hidden = false;
    link.onclick = () => showEnd(link);
  }
  card.querySelector(".filters").addEventListener("input", show);
  card.append(pages.bar);
  show();
}
