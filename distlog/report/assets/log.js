const LINES_A_PAGE = 200;

/** "0-3,8" as [[0, 3], [8, 8]], or null if the text is no set of ranks. */
function rankSpans(text) {
  const parts = text.replace(/\s*-\s*/g, "-").split(/[,\s]+/).filter(Boolean);
  const matches = parts.map((part) => /^(\d+)(?:-(\d*))?$/.exec(part));
  if (matches.includes(null)) return null;
  return matches.map(([, low, high]) => [+low, high === "" ? Infinity : +(high ?? low)]);
}

function highlighted(text, wanted) {
  if (!wanted) return [text];
  const pattern = new RegExp(`(${wanted.replace(/[^\w\s]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, at) => (at % 2 ? element("mark", {}, part) : part));
}

function logLine(line, wanted) {
  const tone = line.levelno >= 40 ? "error" : line.levelno >= 30 ? "warning" : "";
  const part = (className, ...content) => element("span", { className }, ...content);
  const ranks = part("ranks", line.ranks || "launcher");
  ranks.title = line.ranks;
  return element(
    "div",
    { className: `line ${tone}` },
    part("clock", line.clock),
    ranks,
    part("step", line.step === null ? "" : `step ${line.step}`),
    part("level", line.level),
    part("text", ...highlighted(line.text, wanted)),
  );
}

function setUpLog(card) {
  const block = dataOf(card);
  const lines = block.lines.map(([number, clock, attempt, ranks, step, level, levelno, text]) => {
    return { number, clock, attempt, ranks, step, level, levelno, text, spans: rankSpans(ranks) };
  });
  const box = card.querySelector(".lines");
  const [text, ranks, level] = card.querySelectorAll("[name]");
  const isFiltered = () => text.value || ranks.value.trim() || +level.value;
  const divider = (words) => element("div", { className: "divider" }, words);

  const pages = pager(LINES_A_PAGE, (page, previous) => {
    box.replaceChildren(...(page.length ? [] : [divider("No line matches.")]));
    for (const line of page) {
      const missing = line.number - (previous?.number ?? 0) - 1;
      if (missing && !isFiltered()) box.append(divider(`${thousands(missing)} left out`));
      if (block.attempts > 1 && (line === page[0] || line.attempt !== previous.attempt)) {
        box.append(divider(`attempt ${line.attempt}`));
      }
      box.append(logLine(line, text.value));
      previous = line;
    }
    box.scrollTop = 0;
  });

  function show() {
    const [wanted, spans] = [text.value.toLowerCase(), rankSpans(ranks.value)];
    ranks.setAttribute("aria-invalid", !spans);
    if (!spans) return pages.show([], () => "Write ranks as 1 or 0-3,8.");
    const overlaps = ([low, high]) => spans.some(([from, to]) => low <= to && from <= high);
    const found = lines.filter(
      (line) =>
        (!+level.value || line.levelno >= +level.value) &&
        (!spans.length || line.spans.some(overlaps)) &&
        line.text.toLowerCase().includes(wanted),
    );
    const absent = block.total - lines.length;
    const rest = absent ? `; ${thousands(absent)} more are not in this report` : "";
    const noun = (amount) => `${isFiltered() ? "matching " : ""}line${amount === 1 ? "" : "s"}`;
    pages.show(found, (amount) => `${thousands(amount)} ${noun(amount)}${rest}`);
  }

  for (const link of document.querySelectorAll(".to-log")) {
    link.hidden = false;
    link.onclick = () => {
      [text.value, ranks.value, level.value] = ["", link.dataset.ranks, "0"];
      show();
      pages.bar.lastChild.click();
      box.scrollTop = box.scrollHeight;
    };
  }
  card.querySelector(".filters").addEventListener("input", show);
  card.append(pages.bar);
  show();
}
