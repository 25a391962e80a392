const table = document.getElementById("layers");
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator("en", { numeric: true });

// Each click goes on from ascending, to descending, to the model's own order.
function sortBy(heading) {
  const next = { ascending: "descending", descending: "none" }[heading.ariaSort] ?? "ascending";
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", next);
  const sign = { ascending: 1, descending: -1, none: 0 }[next];
  const compare = (one, other) => {
    const cells = [one, other].map((row) => row.cells[heading.cellIndex]);
    if (!heading.classList.contains("number")) {
      return sign * collator.compare(...cells.map((cell) => cell.textContent));
    }
    const [a, b] = cells.map((cell) => Number(cell.dataset.value));
    return isNaN(a) - isNaN(b) || sign * (a - b) || 0; // undefined values come last either way
  };
  table.tBodies[0].append(...(sign ? [...rows].sort(compare) : rows));
}

const figuresOf = (row) => document.querySelector(row.querySelector("a").hash);

headings.forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
for (const row of rows) {
  row.querySelector("a").addEventListener("click", () => (figuresOf(row).open = true));
}
document.getElementById("filter").addEventListener("input", ({ target }) => {
  for (const row of rows) {
    const name = row.cells[0].textContent.toLowerCase();
    row.hidden = figuresOf(row).hidden = !name.includes(target.value.toLowerCase());
  }
});
