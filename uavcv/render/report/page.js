"use strict";
// Names come from users' files, so they reach the page only as text nodes.
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const { objects, properties, views, zones } = data;
const CROPS_PER_PAGE = 60, MAX_POLYGONS = 4000, UNKNOWN_COLOR = "#999";
const RAMP = Array.from({ length: 12 }, (_, n) => `hsl(${250 + 15.5 * n} 95% ${45 + 1.2 * n}%)`);

const canvas = $("#map"), context = canvas.getContext("2d");
const allRows = objects.class.map((_, row) => row);
const bounds = objects.rings.map(computeBounds);
const scores = properties.score?.values ?? [];
const basemaps = new Map();
const state = { view: 0, zoom: 1, x: 0, y: 0, filteredRows: allRows, selection: null, hidden: new Set(), cropRows: [], colorIndices: [], colors: [] };

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function createSwatch(background) {
  return createElement("i", { style: `background: ${background}` });
}

function formatValue(value) {
  if (value === null || value === undefined) return "–";
  if (typeof value === "object") return JSON.stringify(value);
  if (typeof value !== "number") return String(value);
  const digits = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", digits);
}

function computeBounds(rings) {
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  for (const ring of rings) {
    ring.forEach((value, n) => {
      box[n % 2] = Math.min(box[n % 2], value);
      box[2 + (n % 2)] = Math.max(box[2 + (n % 2)], value);
    });
  }
  return box;
}

async function loadImage(source) {
  const image = createElement("img", { src: source });
  await image.decode();
  return image;
}

function getBasemap(view) {
  if (!basemaps.has(view)) basemaps.set(view, loadImage(views[view].image));
  return basemaps.get(view);
}

// Map

function addRingsToPath(rings) {
  for (const ring of rings) {
    for (let n = 0; n < ring.length; n += 2) {
      context[n ? "lineTo" : "moveTo"](ring[n] * state.zoom + state.x, ring[n + 1] * state.zoom + state.y);
    }
    context.lineTo(ring[0] * state.zoom + state.x, ring[1] * state.zoom + state.y);
  }
}

function isInViewport(box) {
  const { zoom, x, y } = state;
  return box[2] * zoom + x > 0 && box[3] * zoom + y > 0
    && box[0] * zoom + x < canvas.clientWidth && box[1] * zoom + y < canvas.clientHeight;
}

function drawZones() {
  const statistic = $("#figure").value;
  const maxValue = zones.reduce((max, zone) => Math.max(max, zone.fields[statistic] ?? 0), 0) || 1;
  $("#scale").hidden = !statistic;
  $("#scale output").value = formatValue(maxValue);
  context.strokeStyle = "#00e0ff";
  context.lineWidth = zones.length > 200 ? 0.3 : 1.5;
  for (const zone of zones.filter((candidate) => isInViewport(candidate.bounds))) {
    const value = zone.fields[statistic];
    context.beginPath();
    addRingsToPath(zone.rings);
    context.fillStyle = typeof value === "number" ? `hsl(${55 - (55 * value) / maxValue} 95% 52% / 0.5)` : "#8888";
    if (statistic) context.fill("evenodd");
    context.stroke();
  }
}

function drawObjects() {
  const rows = state.filteredRows.filter((row) => objects.view[row] === state.view && isInViewport(bounds[row]));
  const minPolygonPx = rows.length > MAX_POLYGONS ? 40 : 4;
  const dotPx = rows.length > 10 * MAX_POLYGONS ? 1.5 : rows.length > MAX_POLYGONS ? 2.5 : 4;
  context.lineWidth = rows.length > 500 ? 1 : 1.5;
  let color = null;
  for (const row of rows) {
    const rowColor = state.colors[state.colorIndices[row]] ?? UNKNOWN_COLOR;
    if (color !== rowColor) context.strokeStyle = context.fillStyle = color = rowColor;
    const [x0, y0, x1, y1] = bounds[row];
    if (Math.max(x1 - x0, y1 - y0) * state.zoom < minPolygonPx) {
      context.fillRect(((x0 + x1) * state.zoom - dotPx) / 2 + state.x, ((y0 + y1) * state.zoom - dotPx) / 2 + state.y, dotPx, dotPx);
    } else {
      context.beginPath();
      addRingsToPath(objects.rings[row]);
      context.stroke();
    }
  }
}

function applyColors() {
  const { values, categories, range } = $("#color-by").value ? properties[$("#color-by").value] : {};
  const createEntry = (color, name) => createElement("div", {}, createSwatch(color), name);
  let legend = [];
  if (categories) {
    Object.assign(state, { colorIndices: values, colors: data.palette });
    legend = categories.slice(0, data.palette.length).map((name, n) => createEntry(data.palette[n], name));
  } else if (range) {
    const toIndex = (value) => Math.round(Math.min(Math.max((value - range[0]) / (range[1] - range[0] || 1), 0), 1) * (RAMP.length - 1));
    Object.assign(state, { colorIndices: values.map((value) => (value === null ? null : toIndex(value))), colors: RAMP });
    legend = [createElement("div", { className: "ramp" }, formatValue(range[0]), createSwatch(`linear-gradient(to right, ${RAMP})`), formatValue(range[1]))];
  } else {
    Object.assign(state, { colorIndices: objects.class, colors: data.colors });
  }
  if (state.colorIndices.some((index) => !state.colors[index])) legend.push(createEntry(UNKNOWN_COLOR, "other or unknown"));
  $("#legend").replaceChildren(...legend);
  $("#classes").classList.toggle("uncolored", Boolean(values));
  draw();
}

function drawScale(metersPerPixel) {
  const meters = 10 ** Math.floor(Math.log10((200 * metersPerPixel) / state.zoom));
  const length = (meters / metersPerPixel) * state.zoom, bottom = canvas.clientHeight - 12;
  context.fillStyle = "#fffc";
  context.fillRect(6, bottom - 22, Math.max(length, 110) + 12, 28);
  context.fillStyle = "#1d2327";
  context.font = "12px system-ui";
  context.fillRect(12, bottom - 2, length, 3);
  context.fillText(`${formatValue(meters)} m; north is up`, 12, bottom - 7);
}

let isDrawing = false;
async function draw() {
  if (isDrawing || !views.length) return;
  isDrawing = true;
  await new Promise(requestAnimationFrame);
  const view = state.view, image = await getBasemap(view);
  isDrawing = false;
  if (view !== state.view) return draw();
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.drawImage(image, state.x, state.y, views[view].width * state.zoom, views[view].height * state.zoom);
  if (views[view].metersPerPixel) drawZones();
  drawObjects();
  if (state.selection?.view === view) {
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 4 }).beginPath();
    addRingsToPath(state.selection.rings);
    context.stroke();
  }
  if (views[view].metersPerPixel) drawScale(views[view].metersPerPixel);
  canvas.dataset.zoom = state.zoom;
}

function showView(view, box = [0, 0, views[view].width, views[view].height], fillFraction = 1) {
  const fit = Math.min(canvas.clientWidth / (box[2] - box[0] || 20), canvas.clientHeight / (box[3] - box[1] || 20));
  $("#view").value = state.view = view;
  state.zoom = fit * fillFraction;
  state.x = (canvas.clientWidth - (box[0] + box[2]) * state.zoom) / 2;
  state.y = (canvas.clientHeight - (box[1] + box[3]) * state.zoom) / 2;
  draw();
}

function zoomBy(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  factor = Math.min(Math.max(state.zoom * factor, 0.002), 200) / state.zoom;
  Object.assign(state, { zoom: state.zoom * factor, x: x + (state.x - x) * factor, y: y + (state.y - y) * factor });
  draw();
}

// Selection

function renderCrop(row) {
  const node = createElement("canvas", { width: 192, height: 192 }), view = objects.view[row];
  const drawImage = (...source) => node.getContext("2d").drawImage(...source);
  if (data.crops[row]) {
    loadImage(data.crops[row]).then((image) => drawImage(image, 96 - image.width, 96 - image.height, 2 * image.width, 2 * image.height));
  } else if (view >= 0) {
    getBasemap(view).then((image) => {
      const [x0, y0, x1, y1] = bounds[row].map((edge) => (edge * image.width) / views[view].width);
      const side = 1.3 * Math.max(x1 - x0, y1 - y0, 12);
      drawImage(image, (x0 + x1 - side) / 2, (y0 + y1 - side) / 2, side, side, 0, 0, 192, 192);
    });
  }
  return node;
}

function showProperties(values, ...headerNodes) {
  const entries = Object.entries(values).filter(([, value]) => value !== null);
  const rows = entries.map((cells) => createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, formatValue(cell)))));
  $("#chosen").replaceChildren(...headerNodes, createElement("table", {}, ...rows));
  draw();
}

function selectObject(row) {
  state.selection = { view: objects.view[row], rings: objects.rings[row] };
  showProperties({
    class: data.classes[objects.class[row]],
    location: objects.latitude[row] === null ? null : `${objects.latitude[row]}, ${objects.longitude[row]}`,
    ...Object.fromEntries(Object.entries(properties).map(([name, { values, categories }]) => [name, categories?.[values[row]] ?? values[row]])),
    image: data.pictures[objects.picture[row]],
  }, renderCrop(row));
}

function selectZone(zone) {
  state.selection = { view: 0, rings: zone.rings };
  showProperties(zone.fields);
}

function selectAt(x, y) {
  const tolerance = 3 / state.zoom, px = (x - state.x) / state.zoom, py = (y - state.y) / state.zoom;
  const containsPoint = (box) => box[0] - tolerance < px && px < box[2] + tolerance && box[1] - tolerance < py && py < box[3] + tolerance;
  const getWidth = (row) => bounds[row][2] - bounds[row][0];
  const [row] = state.filteredRows.filter((n) => objects.view[n] === state.view && containsPoint(bounds[n])).sort((a, b) => getWidth(a) - getWidth(b));
  if (row !== undefined) return selectObject(row);
  const zone = views[state.view].metersPerPixel && zones.find((candidate) => {
    context.beginPath();
    if (containsPoint(candidate.bounds)) addRingsToPath(candidate.rings);
    return context.isPointInPath(x * devicePixelRatio, y * devicePixelRatio, "evenodd");
  });
  if (zone) selectZone(zone);
}

// Lists

function listCrops() {
  for (const row of state.cropRows.splice(0, CROPS_PER_PAGE)) {
    const title = `${scores[row]?.toFixed(2) ?? ""} ${data.classes[objects.class[row]] ?? ""}`;
    const onclick = () => {
      selectObject(row);
      if (objects.view[row] >= 0) showView(objects.view[row], bounds[row], 0.15);
      $("main").scrollIntoView();
    };
    $("#crops").append(createElement("figure", { title, onclick }, renderCrop(row), createElement("figcaption", {}, title)));
  }
  $("#more").hidden = !state.cropRows.length;
}

const byScore = allRows.toSorted((a, b) => (scores[b] ?? 1) - (scores[a] ?? 1));
function applyFilters() {
  const minScore = Number($("#score").value), counts = data.classes.map(() => 0);
  const confidentRows = byScore.filter((row) => (scores[row] ?? 1) >= minScore);
  for (const row of confidentRows) counts[objects.class[row]]++;
  state.filteredRows = confidentRows.filter((row) => !state.hidden.has(objects.class[row]));
  if ($("#order").value === "1") state.filteredRows.reverse();
  document.querySelectorAll("#classes output").forEach((output, n) => (output.value = formatValue(counts[n])));
  $("#lowest").value = minScore.toFixed(2);
  $("#summary").textContent = `${formatValue(state.filteredRows.length)} of ${formatValue(byScore.length)} objects`;
  $("#crops").replaceChildren();
  const hasPixels = (row) => row in data.crops || objects.view[row] >= 0;
  state.cropRows = state.filteredRows.toSorted((a, b) => hasPixels(b) - hasPixels(a));
  listCrops();
  draw();
}

function sortZones(heading) {
  const direction = (heading.ariaSort = heading.ariaSort === "descending" ? "ascending" : "descending") === "ascending" ? 1 : -1;
  const getText = (row) => row.cells[heading.cellIndex].textContent;
  const getNumber = (row) => parseFloat(getText(row).replaceAll(",", "").replace("–", "-Infinity"));
  const compareRows = (a, b) => getNumber(a) - getNumber(b) || getText(a).localeCompare(getText(b), "en", { numeric: true });
  $("#zones tbody").append(...[...$("#zones tbody").rows].sort((a, b) => direction * compareRows(a, b)));
}

function showZone(zone) {
  selectZone(zone);
  if (zone.rings.length) showView(0, zone.bounds, 0.6);
  $("main").scrollIntoView();
}

// Initialization

data.classes.forEach((name, n) => {
  const onchange = (event) => (state.hidden[event.target.checked ? "delete" : "add"](n), applyFilters());
  $("#classes").append(createElement("label", {}, createElement("input", { type: "checkbox", checked: true, onchange }), createSwatch(data.colors[n]), name, createElement("output")));
});
for (const zone of zones) zone.bounds = computeBounds(zone.rings);
const numericColumns = [...new Set(zones.flatMap(({ fields }) => Object.keys(fields).filter((name) => typeof fields[name] === "number")))];
$("#figure").append(new Option("none", ""), ...numericColumns.map((name) => new Option(name, name)));
$("#figure").value = ["risk", "loss_t_ha"].find((name) => numericColumns.includes(name)) ?? "";
$("#view").append(...views.map((view, n) => new Option(view.name, n)));
$("#color-by").append(new Option("class", ""), ...Object.keys(properties).map((name) => new Option(name, name)));
$("#color-by").value = data.colorBy;
$("#view").hidden = views.length < 2;
$("#stage").hidden = !views.length;
$("#shading").hidden = !zones.some((zone) => zone.rings.length);
$("#threshold").hidden = $("#order").hidden = !scores.length;

for (const heading of document.querySelectorAll("#zones th")) heading.onclick = () => sortZones(heading);
for (const row of document.querySelectorAll("#zones tbody tr")) row.onclick = () => showZone(zones[row.dataset.zone]);
$("#score").oninput = $("#order").onchange = applyFilters;
$("#color-by").onchange = applyColors;
$("#figure").onchange = window.onresize = draw;
$("#more").onclick = listCrops;
$("#view").onchange = $("#fit").onclick = () => showView(Number($("#view").value));
$("#zoom-in").onclick = () => zoomBy(1.6);
$("#zoom-out").onclick = () => zoomBy(1 / 1.6);
canvas.onwheel = (event) => (event.preventDefault(), zoomBy(event.deltaY < 0 ? 1.25 : 0.8, event.offsetX, event.offsetY));
const pointers = new Map();
let dragDistance = 0;
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
  dragDistance = pointers.size > 1 ? Infinity : 0;
};
canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
canvas.onpointerup = (event) => pointers.delete(event.pointerId) && dragDistance < 8 && selectAt(event.offsetX, event.offsetY);
canvas.onpointermove = ({ pointerId, offsetX: x, offsetY: y }) => {
  if (!pointers.has(pointerId)) return;
  const [lastX, lastY] = pointers.get(pointerId), [, pivot] = [...pointers].find(([id]) => id !== pointerId) ?? [];
  pointers.set(pointerId, [x, y]);
  if (pivot) return zoomBy(Math.hypot(x - pivot[0], y - pivot[1]) / (Math.hypot(lastX - pivot[0], lastY - pivot[1]) || 1), ...pivot);
  dragDistance += Math.hypot(x - lastX, y - lastY);
  Object.assign(state, { x: state.x + x - lastX, y: state.y + y - lastY });
  draw();
};

if (views.length) showView(0);
applyColors();
applyFilters();
