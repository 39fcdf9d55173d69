const ROWS_A_PAGE = 12;
const NUMBER = /^(-|<?[-+]?[\d,.]+(e[-+]\d+)?( ?([KMGT]?i?B|%|x|ms|s|min|h))?)$/;
const inNameOrder = new Intl.Collator("en", { numeric: true }).compare;

// A cell is a text, or a number's text and value.
const textOf = (cell) => (Array.isArray(cell) ? cell[0] : cell);

function alignments({ columns, rows }) {
  const numeric = (cell) => Array.isArray(cell) || !cell || NUMBER.test(cell);
  const isRight = (at) => columns[at] !== "Ranks" && rows.every((row) => numeric(row.cells[at]));
  return columns.map((_, at) => (isRight(at) ? "number" : ""));
}

function tableRow(row, classes) {
  const cells = row.cells.map((cell, at) =>
    element("td", { className: classes[at] }, textOf(cell)),
  );
  const line = element("tr", { className: row.marked ? "marked" : "" }, ...cells);
  if (row.details) {
    const button = element("button", { type: "button", className: "opener" }, textOf(row.cells[0]));
    button.setAttribute("aria-expanded", false);
    button.onclick = () => {
      const opening = button.getAttribute("aria-expanded") === "false";
      button.setAttribute("aria-expanded", opening);
      if (!opening) return line.nextSibling.remove();
      const inside = element("td", { colSpan: cells.length }, ...row.details.map(detail));
      line.after(element("tr", { className: "details" }, inside));
    };
    cells[0].replaceChildren(button);
  }
  return line;
}

function table(titles, classes, body) {
  const heads = titles.map((title, at) =>
    element("th", { scope: "col", className: classes[at] }, title),
  );
  return element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body);
}

function detail(block) {
  if (block.type === "facts") {
    const pairs = block.pairs.map(([name, text]) =>
      element("div", {}, element("dt", {}, name), element("dd", {}, text)),
    );
    return element("dl", { className: "facts" }, ...pairs);
  }
  const classes = alignments(block);
  const body = element("tbody", {}, ...block.rows.map((row) => tableRow(row, classes)));
  const made = table(block.columns, classes, body);
  made.createCaption().textContent = block.title;
  return made;
}

function compareCells(a, b) {
  if (!Array.isArray(a) || !Array.isArray(b)) return inNameOrder(textOf(a), textOf(b));
  return (a[1] ?? -Number.MAX_VALUE) - (b[1] ?? -Number.MAX_VALUE);
}

function setUpGrid(card) {
  const block = dataOf(card);
  const classes = alignments(block);
  const body = element("tbody");
  const pages = pager(ROWS_A_PAGE, (rows) =>
    body.replaceChildren(...rows.map((row) => tableRow(row, classes))),
  );
  const search = element("input", { type: "search", placeholder: "Filter", oninput: show });
  search.autocomplete = "off";
  search.setAttribute("aria-label", `Filter: ${block.title}`);

  function show() {
    const wanted = search.value.trim().toLowerCase();
    const has = (cell) => textOf(cell).toLowerCase().includes(wanted);
    const rows = block.rows.filter((row) => row.cells.some(has));
    pages.show(rows, (amount) => counted(amount, "row"));
  }

  function sortBy(at, head) {
    const before = head.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : classes[at] === "number";
    for (const other of head.parentNode.children) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", descending ? "descending" : "ascending");
    block.rows.sort((a, b) => (descending ? -1 : 1) * compareCells(a.cells[at], b.cells[at]));
    show();
  }

  const sorter = (title, at) =>
    element("button", { type: "button", onclick: (e) => sortBy(at, e.target.parentNode) }, title);
  const titles = block.columns.map((title, at) => title && sorter(title, at));
  const frame = element("div", { className: "scroll" }, table(titles, classes, body));
  card.append(...(block.rows.length > ROWS_A_PAGE ? [search, frame, pages.bar] : [frame]));
  show();
}
