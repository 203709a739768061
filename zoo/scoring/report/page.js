"use strict";
const byId = id => document.getElementById(id);
const thousands = count => count.toLocaleString("en");
const percent = share => `${(100 * share).toFixed(1)}\u00a0%`;

// The table of classes

const table = byId("scores"), rows = [...table.tBodies[0].rows], headings = [...table.tHead.rows[0].cells];

function sortBy(heading) {
  const column = heading.cellIndex, isText = heading.classList.contains("name");
  const isRising = heading.getAttribute("aria-sort") !== "ascending";
  const valueOf = row => isText ? row.cells[column].textContent.trim() : row.cells[column].dataset.value;
  const compare = isText ? new Intl.Collator(undefined, {numeric: true}).compare : (a, b) => a - b;
  const known = rows.filter(valueOf), missing = rows.filter(row => !valueOf(row));
  known.sort((a, b) => (isRising ? 1 : -1) * compare(valueOf(a), valueOf(b)));
  table.tBodies[0].append(...known, ...missing);
  table.parentElement.scrollTop = 0;
  headings.forEach(other => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", isRising ? "ascending" : "descending");
  const orders = isText ? ["from A to Z", "from Z to A"] : ["the lowest first", "the highest first"];
  byId("order").textContent = `by ${heading.textContent.replace(/^[A-Z][a-z]/, start => start.toLowerCase())}, ${orders[isRising ? 0 : 1]}`;
}

const plain = name => name.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_-]+/g, " ").trim();

function search() {
  const wanted = plain(byId("search").value), matches = name => plain(name).includes(wanted);
  rows.forEach(row => row.hidden = !matches(row.cells[0].textContent));
  const count = rows.filter(row => !row.hidden).length;
  const absent = JSON.parse(byId("search").dataset.absent).filter(matches);
  const notes = [];
  if (count) notes.push(`${thousands(count)} of ${thousands(rows.length)} classes.`);
  if (absent.length) notes.push(`The set has no images of ${absent.slice(0, 5).join(", ")}${absent.length > 5 ? " and others" : ""}.`);
  byId("found").textContent = wanted && (notes.join(" ") || "No class has that name.");
}

headings.forEach(heading => heading.addEventListener("click", () => sortBy(heading)));
byId("search").addEventListener("input", search);
// A click anywhere in a row does what its first link does.
document.querySelectorAll("tbody").forEach(body => body.addEventListener("click", event => {
  if (!event.target.closest("a") && getSelection().isCollapsed) event.target.closest("tr")?.querySelector("a")?.click();
}));

// The gallery. The address holds its filter, so that Back undoes one.

const FIRST_SHOWN = 48;
const figures = [...document.querySelectorAll("figure")];
const markOf = figure => figure.querySelector("input");
const marked = () => figures.filter(figure => markOf(figure).checked);
let matching = figures;

function filterGallery(limit = FIRST_SHOWN) {
  if (!figures.length) return;
  const link = [...document.querySelectorAll("a[data-total]")].find(one => one.hash === location.hash);
  const {title, total} = (link ?? byId("pictures")).dataset;
  matching = figures.filter(figure => !link || figure.dataset.filters.split(" ").includes(link.hash.slice(1)));
  const shown = new Set(matching.slice(0, limit));
  figures.forEach(figure => figure.hidden = !shown.has(figure));
  byId("pictures").textContent = title;
  byId("count").textContent = Number(total) ? `${thousands(shown.size)} of ${thousands(Number(total))}` : "There is none.";
  byId("all").hidden = !link;
  byId("more").hidden = shown.size === matching.length;
  byId("more").textContent = `Show ${thousands(matching.length - shown.size)} more`;
  return link;
}

function goToFilter() {
  if (!filterGallery()) return;
  byId("pictures").scrollIntoView();
  byId("pictures").focus({preventScroll: true});
}

function countMarks() {
  if (!figures.length) return;
  const count = marked().length;
  byId("marked").textContent = count ? `${thousands(count)} marked` : "";
  document.querySelectorAll(".needs-marks").forEach(button => button.disabled = !count);
}

function setMarks(some, isMarked) {
  some.forEach(figure => markOf(figure).checked = isMarked);
  countMarks();
}

const markedNames = () => [...new Set(marked().map(figure => `${JSON.parse(figure.dataset.file)}\n`))].join("");

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], {type: "text/plain;charset=utf-8"}));
  Object.assign(document.createElement("a"), {href, download: name}).click();
}

const actions = {
  "more": () => filterGallery(Infinity),
  "mark-shown": () => setMarks(figures.filter(figure => !figure.hidden), true),
  "unmark": () => setMarks(figures, false),
  "copy": () => navigator.clipboard.writeText(markedNames()).then(
    () => byId("marked").textContent = `${thousands(marked().length)} copied`,
    () => byId("marked").textContent = "The browser does not allow copying. Save the list instead."),
  "save": () => download("marked.txt", markedNames()),
  "save-corrections": () => {
    const lines = marked().map(figure => JSON.parse(figure.dataset.correction));
    download("corrections.csv", JSON.parse(byId("corrections").dataset.start) + lines.join(""));
  },
  "previous": () => step(-1),
  "next": () => step(1),
  "close": () => dialog.close(),
};
for (const [id, action] of Object.entries(actions)) byId(id)?.addEventListener("click", action);
document.querySelector(".gallery")?.addEventListener("change", countMarks);
// A link to the filter that is shown already changes no address.
document.addEventListener("click", event => event.target.closest("a[data-total]")?.hash === location.hash && goToFilter());

const heatSwitches = document.querySelectorAll(".heat-switch");
heatSwitches.forEach(one => one.addEventListener("change", () => {
  heatSwitches.forEach(other => other.checked = one.checked);
  document.body.classList.toggle("shows-heat", one.checked);
}));

// The enlarged picture

const dialog = byId("enlarged");
let enlarged;

function enlarge(figure) {
  const copies = selector => [...figure.querySelectorAll(selector)].map(one => one.cloneNode(true));
  enlarged = figure;
  dialog.querySelector(".frame").replaceChildren(...copies("img"));
  dialog.querySelector(".caption").replaceChildren(...copies("figcaption > span"));
  byId("mark").checked = markOf(figure).checked;
  if (!dialog.open) dialog.showModal();
}

function step(by) {
  const other = matching[matching.indexOf(enlarged) + by];
  if (other?.hidden) filterGallery(Infinity);
  if (other) enlarge(other);
}

figures.forEach(figure => figure.querySelector("button")?.addEventListener("click", () => enlarge(figure)));
byId("mark").addEventListener("change", () => setMarks([enlarged], byId("mark").checked));
dialog.addEventListener("close", () => enlarged.querySelector("button")?.focus());
dialog.addEventListener("keydown", event => {
  const by = {ArrowLeft: -1, ArrowRight: 1}[event.key];
  if (by && !event.altKey) step(by);
});

// Calibration

function showThreshold() {
  const slider = byId("threshold");
  if (!slider) return;
  const [kept, right] = [slider.dataset.kept, slider.dataset.right].map(one => JSON.parse(one)), level = slider.value;
  const result = kept[level] ? `${percent(kept[level] / kept[0])} of the answers are kept, and ${percent(right[level] / kept[level])} of those are right` : "no answer is kept";
  byId("kept").textContent = `At ${level}\u00a0%, ${result}.`;
}

byId("threshold")?.addEventListener("input", showThreshold);

addEventListener("hashchange", () => {
  dialog.close();
  goToFilter();
});
// After Back, the browser fills the fields in again, but only once this event has passed.
addEventListener("pageshow", () => setTimeout(() => [search, countMarks, showThreshold].forEach(update => update())));
goToFilter();
