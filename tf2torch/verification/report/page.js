const [words, wanted, shown] = ["words", "status", "shown"].map((id) => document.getElementById(id));
const rows = [...document.querySelectorAll("#layers tbody tr")];

function filter() {
  const terms = words.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !terms.every((term) => text.includes(term)) || !["", row.dataset.status].includes(wanted.value);
  }
  shown.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

words.addEventListener("input", filter);
wanted.addEventListener("change", filter);
for (const dot of document.querySelectorAll("circle")) {
  dot.addEventListener("click", () => {
    words.value = wanted.value = "";
    filter();
    for (const row of rows) row.classList.toggle("chosen", row.id === dot.dataset.row);
    document.getElementById(dot.dataset.row).scrollIntoView({ block: "center" });
  });
}
filter();
