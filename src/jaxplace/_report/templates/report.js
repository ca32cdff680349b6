const all = selector => [...document.querySelectorAll(selector)];

for (const table of all("table")) {
  const body = table.tBodies[0], headers = [...table.tHead.rows[0].cells];
  for (const header of headers) {
    header.addEventListener("click", () => {
      const column = header.cellIndex, key = row => row.cells[column].dataset.sort;
      const descending = header.ariaSort ? header.ariaSort === "ascending" : column > 0;
      const order = (a, b) => column ? key(a) - key(b) : key(a).localeCompare(key(b), "en", {numeric: true});
      body.append(...[...body.rows].sort((a, b) => descending ? order(b, a) : order(a, b)));
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = descending ? "descending" : "ascending";
    });
  }
  const filter = document.querySelector(`input[aria-controls="${table.id}"]`);
  filter.addEventListener("input", () => {
    const wanted = filter.value.trim().toLowerCase();
    for (const row of body.rows) row.hidden = !row.textContent.toLowerCase().includes(wanted);
  });
}

// Every chart shows the same part of the run, from `start` for `width`, as shares of its whole length.
const seconds = Number(document.body.dataset.seconds);
let start = 0, width = 1;

function show(from, share) {
  width = Math.min(1, Math.max(1 / 2048, share));
  start = Math.min(1 - width, Math.max(0, from));
  document.body.style.setProperty("--start", start);
  document.body.style.setProperty("--width", width);
  const digits = Math.max(0, Math.ceil(-Math.log10(seconds * width / 40)));
  for (const axis of all(".axis")) {
    [...axis.children].forEach((tick, i) => {
      tick.textContent = `${(seconds * (start + width * i / 4)).toFixed(Math.min(digits, 9))} s`;
    });
  }
}

const actions = {
  "+": () => show(start + width / 4, width / 2),
  "=": () => actions["+"](),
  "-": () => show(start - width / 2, width * 2),
  "0": () => show(0, 1),
  "ArrowLeft": () => show(start - width / 4, width),
  "ArrowRight": () => show(start + width / 4, width),
};
for (const button of all("button[data-key]")) button.addEventListener("click", actions[button.dataset.key]);

for (const chart of all(".plot, .lane")) {
  const share = event => (event.clientX - chart.getBoundingClientRect().left) / chart.clientWidth;
  let pressed = null;
  chart.addEventListener("pointerdown", event => { pressed = share(event); });
  chart.addEventListener("pointerleave", () => { pressed = null; });
  chart.addEventListener("pointerup", event => {
    const dragged = pressed === null ? 0 : Math.abs(share(event) - pressed);
    if (dragged > 0.01) show(start + width * Math.min(pressed, share(event)), width * dragged);
    pressed = null;
  });
  chart.addEventListener("dblclick", actions["0"]);
  chart.addEventListener("keydown", event => {
    if (Object.hasOwn(actions, event.key) && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      actions[event.key]();
    }
  });
}
show(0, 1);
