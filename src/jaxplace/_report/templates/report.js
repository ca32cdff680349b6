// Sorts and filters the page's tables, copies its patch, and zooms its charts.

const all = selector => [...document.querySelectorAll(selector)];

for (const table of all("table.sortable")) {
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  for (const header of headers) {
    header.addEventListener("click", () => {
      // The first column has names, which start in ascending order. The others have numbers, largest first.
      const isNumber = header.cellIndex > 0;
      const key = row => row.cells[header.cellIndex].dataset.sort;
      const descending = header.ariaSort ? header.ariaSort === "ascending" : isNumber;
      const order = (a, b) => isNumber ? key(a) - key(b) : key(a).localeCompare(key(b), "en", {numeric: true});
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

document.querySelector("#copy")?.addEventListener("click", async ({target}) => {
  const patch = document.querySelector("#patch pre");
  try {
    await navigator.clipboard.writeText(patch.textContent);
    target.textContent = "Copied";
  } catch {  // A page that is served over plain HTTP has no clipboard.
    patch.parentElement.open = true;
    getSelection().selectAllChildren(patch);
    target.textContent = "Selected, for you to copy";
  }
});

// Every chart shows the same part of the run, from `start` for `width`, as shares of its whole length.
const seconds = Number(document.body.dataset.seconds);
let start = 0;
let width = 1;

// Zoom every chart to a part of the run, and label the axes and the steps for it.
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
  for (const chart of all(".plot, .steps")) numberSteps(chart);
}

const place = mark => parseFloat(mark.style.left) / 100;

// Write the number of each step in view that has room for it.
function numberSteps(chart) {
  const room = chart.clientWidth;
  let free = 0;  // The first pixel that no label covers.
  for (const mark of chart.querySelectorAll(".step")) {
    const label = `step ${mark.dataset.step}`;
    const left = (place(mark) - start) / width * room;
    const right = left + 7 * label.length + 8;  // A character is about 7 pixels wide.
    const fits = left >= free && right <= room;
    mark.textContent = fits ? label : "";
    if (fits) free = right;
  }
}

function showLoop() {
  const steps = all(".step").map(place);
  if (!steps.length) return;
  // The first step compiles, which would squeeze the rest.
  const first = steps[steps.length > 3 ? 1 : 0];
  const length = Math.max(...steps) - first;
  show(first - length / 20, length * 1.1);
}

const actions = {
  "+": () => show(start + width / 4, width / 2),
  "=": () => actions["+"](),
  "-": () => show(start - width / 2, width * 2),
  "0": () => show(0, 1),
  "s": showLoop,
  "ArrowLeft": () => show(start - width / 4, width),
  "ArrowRight": () => show(start + width / 4, width),
};
for (const button of all("button[data-key]")) button.addEventListener("click", actions[button.dataset.key]);

document.addEventListener("keydown", event => {
  const isTyping = event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey;
  const scrolls = event.key.startsWith("Arrow") && (width === 1 || event.target.closest(".scroll"));
  if (Object.hasOwn(actions, event.key) && !isTyping && !scrolls) {
    event.preventDefault();
    actions[event.key]();
  }
});

// A drag across a chart shows its selection, and then zooms to it.
for (const chart of all(".plot, .lane")) {
  const selection = Object.assign(document.createElement("div"), {className: "selection"});
  let pressed = null;  // Where the drag began, as a share of the chart's width.
  const share = event => {
    const box = chart.getBoundingClientRect();
    return Math.min(1, Math.max(0, (event.clientX - box.left) / box.width));
  };
  const dragged = event => [Math.min(pressed, share(event)), Math.abs(share(event) - pressed)];
  const release = () => {
    pressed = null;
    selection.remove();
  };
  chart.addEventListener("pointerdown", event => {
    if (event.button !== 0) return;
    pressed = share(event);
    chart.setPointerCapture(event.pointerId);  // The drag goes on outside the chart.
  });
  chart.addEventListener("pointermove", event => {
    if (pressed === null) return;
    const [left, length] = dragged(event);
    selection.style.cssText = `left: ${100 * left}%; width: ${100 * length}%`;
    chart.append(selection);
  });
  chart.addEventListener("pointerup", event => {
    if (pressed === null) return;
    const [left, length] = dragged(event);
    if (length > 0.01) show(start + width * left, width * length);
    release();
  });
  chart.addEventListener("pointercancel", release);
  chart.addEventListener("dblclick", actions["0"]);
}
window.addEventListener("resize", () => show(start, width));
show(0, 1);
