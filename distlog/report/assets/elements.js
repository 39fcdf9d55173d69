"use strict";

/** Strings among the children become text nodes, so a run's text is never read as markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function dataOf(card) {
  return JSON.parse(card.querySelector(":scope > script").textContent);
}

function thousands(number) {
  return number.toLocaleString("en-US");
}

function counted(amount, noun) {
  return `${thousands(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** "0-3,8" as [[0, 3], [8, 8]], or null if the text is no set of ranks or steps. */
function spansIn(text) {
  const parts = text.replace(/\s*-\s*/g, "-").split(/[,\s[\]]+/).filter(Boolean);
  const matches = parts.map((part) => /^(\d+)(?:-(\d*))?$/.exec(part));
  if (matches.includes(null)) return null;
  const spans = matches.map(([, low, high]) => [+low, high === "" ? Infinity : +(high ?? low)]);
  return spans.every(([low, high]) => low <= high) ? spans : null;
}

/** Ascending numbers as "0-3,8". */
function spansText(numbers) {
  const spans = [];
  for (const number of numbers) {
    if (spans.at(-1)?.[1] === number - 1) spans.at(-1)[1] = number;
    else spans.push([number, number]);
  }
  return spans.map(([low, high]) => (low === high ? low : `${low}-${high}`)).join(",");
}

/** Calls `choose` with the index of each option that is picked from the card's switch. */
function onSwitch(card, choose) {
  const control = card.querySelector(".switch");
  control?.addEventListener("change", () => choose(control.selectedIndex));
  const buttons = [...card.querySelectorAll(".switch button")];
  buttons.forEach((button, index) =>
    button.addEventListener("click", () => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
      choose(index);
    }),
  );
}

/** Hands `draw` one page of a list at a time. The last page is a full one. */
function pager(size, draw) {
  let items = [];
  let start = 0;
  let describe = String;
  const last = () => Math.max(items.length - size, 0);
  const status = element("span", { role: "status" });
  const [Previous, Next] = [() => start - size, () => start + size];
  const buttons = Object.entries({ First: () => 0, Previous, Next, Last: last }).map(
    ([name, target]) => element("button", { type: "button", onclick: () => go(target()) }, name),
  );

  function go(target) {
    start = Math.min(Math.max(target, 0), last());
    const end = Math.min(start + size, items.length);
    const range = last() ? `${thousands(start + 1)}–${thousands(end)} of ` : "";
    status.textContent = range + describe(items.length);
    buttons.forEach((button, index) => {
      button.hidden = !last();
      // A disabled button would drop the keyboard's focus.
      button.setAttribute("aria-disabled", start === (index < 2 ? 0 : last()));
    });
    draw(items.slice(start, end), items[start - 1]);
  }

  return {
    bar: element("div", { className: "pager" }, status, ...buttons),
    show(list, words) {
      [items, describe] = [list, words];
      go(0);
    },
    centre: (index) => go(index - size / 2),
    start: () => start,
    go,
  };
}
