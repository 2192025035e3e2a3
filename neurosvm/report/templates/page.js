"use strict";

const MAX_CANVAS_PIXELS = 480;
// The labels at the left and right edge of the sagittal, coronal and axial view.
const EDGE_LABELS = [["P", "A"], ["L", "R"], ["L", "R"]];

function clamp(value, min, max) {
  return Math.max(min, Math.min(max, value));
}

// Numbers come before text in either direction; `sign` is 1 for ascending order.
function compareCells(firstText, secondText, sign) {
  const first = parseFloat(firstText);
  const second = parseFloat(secondText);
  if (isNaN(first) !== isNaN(second)) return isNaN(first) ? 1 : -1;
  return sign * (first - second || firstText.localeCompare(secondText, "en", {numeric: true}));
}

function enableSorting(table) {
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  headers.forEach((header, columnIndex) => {
    const sortRows = () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      headers.forEach(other => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const entries = [...body.rows].map(row => ({row, text: row.cells[columnIndex].textContent.trim()}));
      entries.sort((first, second) => compareCells(first.text, second.text, sign));
      entries.forEach(({row}) => body.append(row));
    };
    header.tabIndex = 0;
    header.addEventListener("click", sortRows);
    header.addEventListener("keydown", event => event.key === "Enter" && sortRows());
  });
}

// The inverse of `_encode_array` in viewer.py.
async function decodeArray(base64, ArrayType) {
  if (!base64) return null;
  const bytes = Uint8Array.from(atob(base64), character => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}

async function startViewer(root) {
  const data = JSON.parse(document.getElementById("viewer-data").textContent);
  const {shape, affine} = data;
  const layerSelect = root.querySelector("select");
  const thresholdSlider = root.querySelector("input");
  const readout = root.querySelector("output");
  const anatomy = await decodeArray(data.anatomy, Uint8Array);
  const regionLabels = await decodeArray(data.regions?.labels, Uint16Array);
  const spacing = [0, 1, 2].map(axis => Math.hypot(...affine.slice(0, 3).map(row => row[axis])));
  const pixelsPerMm = MAX_CANVAS_PIXELS / Math.max(...shape.map((count, axis) => count * spacing[axis]));
  const views = [...root.querySelectorAll("canvas")].map((canvas, axis) => {
    const [horizontalAxis, verticalAxis] = [0, 1, 2].filter(other => other !== axis);
    canvas.width = Math.ceil(pixelsPerMm * shape[horizontalAxis] * spacing[horizontalAxis]);
    canvas.height = Math.ceil(pixelsPerMm * shape[verticalAxis] * spacing[verticalAxis]);
    return {canvas, axis, horizontalAxis, verticalAxis};
  });
  let layer;
  let values;  // in units of layer.step
  let significant;
  let cursor;  // voxel indices

  function getFlatIndex(voxel) {
    return (voxel[0] * shape[1] + voxel[1]) * shape[2] + voxel[2];
  }

  // RGBA, blended as in `_blend_overlay` of brain_figures.py.
  function computeColour(index, threshold) {
    const value = values[index] * layer.step;
    const maskGrey = value ? 110 : 0;
    const grey = anatomy ? anatomy[index] : maskGrey;
    const fraction = clamp(value / layer.limit, -1, 1);
    let opacity = Math.min(1, 2 * Math.abs(fraction));
    if (significant) opacity = significant[index] ? 1 : 0.3 * opacity;
    if (Math.abs(value) < threshold) opacity = 0;
    const colour = data.colours[Math.round(127.5 * (fraction + 1))];
    return [...colour.map(channel => grey + opacity * (channel - grey)), 255];
  }

  function drawView({canvas, axis, horizontalAxis, verticalAxis}) {
    const image = new ImageData(shape[horizontalAxis], shape[verticalAxis]);
    const threshold = thresholdSlider.value / 100 * layer.limit;
    const voxel = [...cursor];
    for (let y = 0; y < image.height; y++) {
      voxel[verticalAxis] = image.height - 1 - y;
      for (let x = 0; x < image.width; x++) {
        voxel[horizontalAxis] = x;
        image.data.set(computeColour(getFlatIndex(voxel), threshold), 4 * (y * image.width + x));
      }
    }
    const slice = new OffscreenCanvas(image.width, image.height);
    slice.getContext("2d").putImageData(image, 0, 0);
    const context = canvas.getContext("2d");
    context.imageSmoothingEnabled = false;
    context.drawImage(slice, 0, 0, canvas.width, canvas.height);
    context.fillStyle = "#f0e442";
    context.fillRect(Math.round((cursor[horizontalAxis] + 0.5) / image.width * canvas.width), 0, 1, canvas.height);
    context.fillRect(0, Math.round((1 - (cursor[verticalAxis] + 0.5) / image.height) * canvas.height), canvas.width, 1);
    if (data.mni) {
      const [leftLabel, rightLabel] = EDGE_LABELS[axis];
      context.font = "20px sans-serif";
      context.fillText(leftLabel, 8, 24);
      context.fillText(rightLabel, canvas.width - 22, 24);
    }
  }

  function drawViewer() {
    views.forEach(drawView);
    const positionMm = affine.slice(0, 3).map(row => cursor.reduce((sum, index, axis) => sum + index * row[axis], row[3]));
    const position = positionMm.map(mm => Number(mm.toFixed(1))).join(", ");
    const region = regionLabels ? `, ${data.regions.names[regionLabels[getFlatIndex(cursor)]]}` : "";
    const value = (values[getFlatIndex(cursor)] * layer.step).toPrecision(2);
    readout.textContent = `${data.mni ? "MNI " : ""}${position} mm${region}. ${layer.label}: about ${value}`;
  }

  function moveCursor(voxel) {
    cursor = voxel.map((index, axis) => clamp(Math.floor(index), 0, shape[axis] - 1));
    drawViewer();
  }

  async function showSelectedLayer() {
    // Decode first, so that no event sees the arrays of two layers.
    const selectedLayer = data.layers[layerSelect.selectedIndex];
    const decodedValues = await decodeArray(selectedLayer.values, Int8Array);
    significant = await decodeArray(selectedLayer.significant, Uint8Array);
    values = decodedValues;
    layer = selectedLayer;
    moveCursor(cursor ?? layer.peak);
  }

  // The grid's axes are taken to be orthogonal. Voxel i spans i to i + 1.
  function convertMmToVoxel(positionMm) {
    const offsets = positionMm.map((mm, row) => mm - affine[row][3]);
    return spacing.map((size, axis) => 0.5 + offsets.reduce((sum, mm, row) => sum + mm * affine[row][axis], 0) / size ** 2);
  }

  for (const {canvas, horizontalAxis, verticalAxis} of views) {
    const followPointer = event => {
      if (!event.buttons) return;
      const bounds = canvas.getBoundingClientRect();
      const voxel = [...cursor];
      voxel[horizontalAxis] = (event.clientX - bounds.left) / bounds.width * shape[horizontalAxis];
      voxel[verticalAxis] = (bounds.bottom - event.clientY) / bounds.height * shape[verticalAxis];
      moveCursor(voxel);
    };
    canvas.addEventListener("pointerdown", followPointer);
    canvas.addEventListener("pointermove", followPointer);
  }
  for (const link of document.querySelectorAll("a[data-peak]")) {
    link.addEventListener("click", async () => {
      layerSelect.selectedIndex = link.dataset.layer;
      await showSelectedLayer();
      moveCursor(convertMmToVoxel(link.dataset.peak.split(",").map(Number)));
    });
  }
  data.layers.forEach(({title}) => layerSelect.add(new Option(title)));
  layerSelect.addEventListener("change", showSelectedLayer);
  thresholdSlider.addEventListener("input", drawViewer);
  root.querySelector("button").addEventListener("click", () => moveCursor(layer.peak));
  await showSelectedLayer();
}

function quoteForShell(text) {
  return /^[\w.+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

function startReview(root) {
  const items = [...root.querySelectorAll("li")];
  const checkboxes = items.map(item => item.querySelector("input"));
  const readout = root.querySelector("output");
  const excluded = new Set(new URLSearchParams(location.hash.slice(1)).getAll("exclude"));
  let current = 0;

  function showScan(index) {
    items[current].removeAttribute("aria-current");
    current = clamp(index, 0, items.length - 1);
    items[current].setAttribute("aria-current", "true");
    const list = items[current].parentElement;
    list.scrollTop = items[current].offsetTop - list.offsetTop - list.clientHeight / 2;
    root.querySelector("iframe").contentWindow.location.replace(items[current].dataset.page);
  }

  function showExclusions() {
    checkboxes.forEach(checkbox => { checkbox.checked = excluded.has(checkbox.value); });
    const ids = [...new Set(checkboxes.filter(checkbox => checkbox.checked).map(checkbox => checkbox.value))].sort();
    readout.textContent = ids.length ? `--exclude ${ids.map(quoteForShell).join(" ")}` : "No scan is marked.";
    root.querySelector("button").disabled = !ids.length;
    history.replaceState(null, "", `#${new URLSearchParams(ids.map(id => ["exclude", id]))}`);
  }

  function toggleExclusion(id) {
    if (!excluded.delete(id)) excluded.add(id);
    showExclusions();
  }

  items.forEach((item, index) => item.addEventListener("click", () => showScan(index)));
  checkboxes.forEach(checkbox => checkbox.addEventListener("change", () => toggleExclusion(checkbox.value)));
  document.addEventListener("keydown", event => {
    const step = {ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1}[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (step) {
      event.preventDefault();
      showScan(current + step);
    } else if (event.key.toLowerCase() === "x") {
      toggleExclusion(checkboxes[current].value);
    }
  });
  root.querySelector("button").addEventListener("click", () => {
    getSelection().selectAllChildren(readout);
    document.execCommand("copy");  // the Clipboard API is not available to every page that is a local file
  });
  showScan(0);
  showExclusions();
}

document.querySelectorAll("#review").forEach(startReview);
document.querySelectorAll("table.sortable").forEach(enableSorting);
document.querySelectorAll("#viewer").forEach(startViewer);
