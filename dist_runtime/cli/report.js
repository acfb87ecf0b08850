// Sorts the table of results, colours the charts by an override, and points out one run. It reads only the page.
"use strict";

const table = document.querySelector("#results");
const rows = [...table.tBodies[0].rows];

function valueIn(row, column) {
  const cell = row.cells[column];
  const text = cell.dataset.value ?? cell.textContent.trim();
  return text === "" || text === "nan" ? null : Number.isNaN(Number(text)) ? text : Number(text);
}

function compare(one, other) {
  if (typeof one === typeof other) return one < other ? -1 : one > other ? 1 : 0;
  return typeof one === "number" ? -1 : 1;
}

const headers = [...table.tHead.rows[0].cells];
for (const [column, header] of headers.entries()) {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const each of headers) each.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const keyed = rows.map((row) => [valueIn(row, column), row]);
    keyed.sort(([one], [other]) => (one === null) - (other === null) || sign * compare(one, other));
    table.tBodies[0].replaceChildren(...keyed.map(([, row]) => row));
  });
}

const MOST_IN_LEGEND = 10;
const lines = [...document.querySelectorAll("path[data-run]")];
const chooser = document.querySelector("#colour");

function colour() {
  const column = Number(chooser.value);
  const values = [...new Set(rows.map((row) => valueIn(row, column)))].sort(compare);
  // From blue by way of green to red, so that neighbouring values look alike.
  const hues = new Map(values.map((value, place) => [value, 240 - (240 * place) / Math.max(1, values.length - 1)]));
  const paint = (value) => `oklch(0.65 0.17 ${25 + hues.get(value)})`;
  const ofRun = new Map(rows.map((row) => [row.dataset.run, paint(valueIn(row, column))]));
  for (const line of lines) line.style.stroke = ofRun.get(line.dataset.run);
  const stride = Math.ceil(values.length / MOST_IN_LEGEND);
  const named = values.filter((_, place) => place % stride === 0 || place === values.length - 1);
  const entries = named.map((value) => {
    const [entry, key] = ["span", "i"].map((tag) => document.createElement(tag));
    key.className = "key";
    key.style.background = paint(value);
    entry.append(key, typeof value === "number" ? String(Number(value.toPrecision(6))) : (value ?? "not set"));
    return entry;
  });
  document.querySelector("#legend").replaceChildren(...entries);
}

if (chooser) {
  chooser.addEventListener("change", colour);
  colour();
}

let pointedOut;
document.addEventListener("mouseover", (event) => {
  const run = event.target.closest("[data-run]")?.dataset.run;
  if (run === pointedOut) return;
  pointedOut = run;
  for (const each of [...lines, ...rows]) each.classList.toggle("chosen", each.dataset.run === run);
});
