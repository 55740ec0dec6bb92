"use strict";

// Sort a table by the clicked column. Empty cells sort last in both directions.
document.addEventListener("click", (event) => {
  const header = event.target.closest("th[scope=col]");
  if (!header) return;
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const sibling of header.parentElement.cells) sibling.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

  const body = header.closest("table").tBodies[0];
  const collator = new Intl.Collator("en", { numeric: true });
  const sortEntries = Array.from(body.rows, (row) => {
    const cell = row.cells[header.cellIndex];
    // The sort key of an interval, or of an estimate with an interval, is its first number.
    const leadingNumber = cell.textContent.match(/^-?[\d,.]+(?:e[-+]?\d+)?(?=%? (?:to |\())/)?.[0];
    const value = Number((cell.dataset.value ?? leadingNumber)?.replace("inf", "Infinity").replaceAll(",", ""));
    return { row, value, text: cell.textContent };
  });
  sortEntries.sort(
    (a, b) =>
      (a.text === "") - (b.text === "") ||
      Number.isNaN(a.value) - Number.isNaN(b.value) ||
      sign * (Number.isNaN(a.value) ? collator.compare(a.text, b.text) : a.value - b.value || 0),
  );
  body.replaceChildren();
  for (const { row } of sortEntries) body.append(row);
  body.closest(".table").scrollTop = 0;
});

// Scroll a focused cell clear of the sticky header and the sticky first column.
document.addEventListener("focusin", (event) => {
  const [container, cell] = [event.target.closest(".table"), event.target.closest("td, th")];
  if (!container || !cell) return;
  const getRect = (element) => element.getBoundingClientRect();
  if (cell.closest("tbody")) {
    container.style.scrollPaddingTop = `${getRect(container.querySelector("thead")).height}px`;
    container.scrollTop -= Math.max(0, getRect(container.querySelector("thead")).bottom - getRect(cell).top);
  }
  if (cell.cellIndex) {
    container.scrollLeft -= Math.max(0, getRect(cell.parentElement.cells[0]).right - getRect(cell).left);
  }
});

// Show the scroll hint when a table overflows, since a browser may hide its scrollbar.
const overflowObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.previousElementSibling.hidden = target.scrollWidth <= target.clientWidth + 1;
  }
});
for (const container of document.querySelectorAll(".table")) overflowObserver.observe(container);
