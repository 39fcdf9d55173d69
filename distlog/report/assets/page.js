function setUpTheme() {
  const button = document.getElementById("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (dark) => {
    document.documentElement.style.colorScheme = dark ? "dark" : "light";
    button.setAttribute("aria-pressed", dark);
    document.dispatchEvent(new Event("theme"));
  };
  button.onclick = () => apply(button.getAttribute("aria-pressed") === "false");
  system.onchange = () => apply(system.matches);
  apply(system.matches);
}

setUpTheme();
document.querySelectorAll(".card.map").forEach(setUpMap);
document.querySelectorAll(".card.grid").forEach(setUpGrid);
document.querySelectorAll(".card.log").forEach(setUpLog);
document.querySelectorAll(".card.chart").forEach(setUpChart);
