"use strict";
// Draws the facts that page.py gathered. They hold users' text, so they only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const KINDS = {
  shared: ["Shared by splits", "bad"],
  duplicate: ["Duplicates", "warn"],
  nan: ["NaN", "bad"],
  blank: ["Blank camera", "bad"],
  frozen: ["Frozen camera", "bad"],
  outlier: ["Outliers", "warn"],
  constant: ["Constant", "warn"],
};
const COLOURS = ["#3b78e7", "#e8710a", "#1e9e62", "#d9435f", "#9160d8", "#12a4b8", "#b8930b", "#d660b4", "#7d8798"];

const find = (selector) => document.querySelector(selector);
const whole = (number) => number.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function short(value, digits = 4) {
  if (value === null) return "NaN";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(2);
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const canvas = (width, ...children) =>
  svg("svg", { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none" }, ...children);
const faint = (...children) => html("p", { class: "faint" }, ...children);
const tag = (kind, text) => html("span", { class: `tag ${KINDS[kind][1]}` }, text);

function table(headings, rows) {
  const row = (cell, texts) => html("tr", {}, ...texts.map((text) => html(cell, {}, text)));
  const body = rows.map((texts) => row("td", texts));
  return html("div", { class: "table" }, html("table", {}, row("th", headings), ...body));
}

// Summary

function duration(seconds) {
  if (seconds < 120) return `${short(seconds, 3)} s`;
  return seconds < 7200 ? `${short(seconds / 60, 3)} min` : `${short(seconds / 3600, 3)} h`;
}

function drawHeader() {
  const count = data.findings.length;
  const isGrave = data.findings.some(({ kind }) => KINDS[kind][1] === "bad");
  const scope = data.split === "all" ? "" : ` in split ${data.split}`;
  find("#verdict").className = isGrave ? "bad" : count ? "warn" : "good";
  find("#verdict").append(
    count ? `${counted(count, "finding")}${scope} to weigh before training` : `The checks found nothing wrong${scope}`,
  );
  const totals = {
    Episodes: whole(data.episodes),
    Steps: whole(data.steps),
    Rate: data.rateHz ? `${short(data.rateHz)} Hz` : "not stated",
    ...(data.rateHz && { Duration: duration(data.steps / data.rateHz) }),
    Cameras: data.cameras.length,
  };
  for (const [name, value] of Object.entries(totals)) {
    find("#totals").append(html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  }
}

/** Writes ascending numbers with runs joined: "0–3, 7". */
function ranges(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}

function drawFindings() {
  if (!data.findings.length) {
    const text = "None: no blank or frozen camera, constant dimension, NaN, outlier, duplicate or shared episode.";
    find("#findings").append(html("p", {}, text));
  }
  for (const { kind, text, episodes, count } of data.findings) {
    const rest = count > episodes.length ? ` and ${whole(count - episodes.length)} more` : "";
    const where = faint(`Episode${count === 1 ? "" : "s"} ${ranges(episodes)}${rest}. `);
    const clip = data.clips.find(({ index }) => episodes.includes(index));
    if (clip) where.append(html("a", { href: "#episodes", onclick: () => load(clip) }, `Show episode ${clip.index}`));
    const body = html("div", {}, html("p", {}, text), where);
    find("#findings").append(html("div", { class: "finding" }, tag(kind, KINDS[kind][0]), body));
  }
}

function histogram({ name, flag, counts, min, max, mean, std }, noun) {
  const [peak, width] = [Math.max(...counts), Math.max(counts.length, 8)];
  const bars = counts.map((count, bin) => {
    const height = count && Math.max(3, (100 * count) / peak); // One stray value must stay visible.
    const x = counts.length === 1 ? (width - 1) / 2 : (bin * (width - 1)) / (counts.length - 1);
    return svg("rect", { x: x + 0.05, y: 100 - height, width: 0.9, height }, svg("title", {}, counted(count, noun)));
  });
  const ends = (...texts) => faint(...texts.map((text) => html("span", {}, text)));
  const figures = counts.length
    ? [ends(short(min), short(max)), ends(`mean ${short(mean, 3)}`, `std ${short(std, 3)}`)]
    : [ends("no finite value")];
  const caption = html("figcaption", {}, name, flag ? tag(flag, flag) : "");
  return html("figure", { class: `histogram ${flag ? "warn" : ""}` }, caption, canvas(width, ...bars), ...figures);
}

function drawDistributions() {
  const grid = (dimensions) => html("div", { class: "histograms" }, ...dimensions.map((one) => histogram(one, "step")));
  const section = find("#distributions");
  const isScalar = ({ dimensions }) => dimensions.length === 1;
  for (const field of data.distributions.filter((field) => !isScalar(field))) {
    section.append(html("h3", {}, field.name), grid(field.dimensions));
  }
  const title = (field, label) => (label === "0" || field.endsWith(label) ? field : `${field}: ${label}`);
  const scalars = data.distributions
    .filter(isScalar)
    .map(({ name, dimensions: [only] }) => ({ ...only, name: title(name, only.name) }));
  if (scalars.length) section.append(html("h3", {}, "Fields of one value"), grid(scalars));
}

function drawFacts() {
  const splits = data.splits.map(([name, ...figures]) => [name, ...figures.map(whole)]);
  const splitTable = table(["Split", "Episodes", "Steps", "Shortest", "Median", "Longest"], splits);
  const lengths = histogram({ name: "Steps in an episode", ...data.lengths }, "episode");
  find("#splits").append(html("div", { class: "pair" }, splitTable, lengths));

  const features = find("#features");
  features.append(table(["Step field", "Type", "Meaning"], data.fields));
  features.append(html("h3", {}, "Episode metadata"), table(["Field", "Type", "Meaning"], data.metadataFields));
  const notes = data.notes.map(([kind, field, text, count]) => [
    kind,
    `${field && `${field}: `}${text}${count ? ` (${counted(count, "episode")})` : ""}`,
  ]);
  const [skipped, ids] = data.skipped;
  if (skipped) notes.push(["skipped", `${counted(skipped, "bad episode")}: ${ids}`]);
  const origin = Object.entries(data.about).filter(([, value]) => value);
  features.append(html("h3", {}, "Origin"), table([], [...origin, ...notes]));
  find("#sampling").append(html("ul", {}, ...data.sampling.map((line) => html("li", {}, line))));
}

// Player

/** Stands in for the video element where there is no camera. */
class Clock {
  paused = true;
  #time = 0;
  #since = 0;

  get currentTime() {
    return this.#time + (this.paused ? 0 : (performance.now() - this.#since) / 1000);
  }
  set currentTime(time) {
    [this.#time, this.#since] = [time, performance.now()];
  }
  async play() {
    [this.currentTime, this.paused] = [this.currentTime, false];
  }
  pause() {
    [this.currentTime, this.paused] = [this.currentTime, true];
  }
}

const video = find("video");
const media = data.cameras.length ? video : new Clock();
let clip;
let followers = []; // Each moves one plot to a frame.

const currentFrame = () => Math.min(clip.frames - 1, Math.floor(media.currentTime * clip.playbackHz));

function seek(frame) {
  media.currentTime = (frame + 0.5) / clip.playbackHz; // The middle of a frame, which no rounding leaves.
  follow();
}

function togglePlay() {
  if (!media.paused) media.pause();
  else {
    if (currentFrame() === clip.frames - 1) seek(0);
    media.play().catch(() => {}); // It rejects when paused again before it starts.
  }
  animate();
}

function animate() {
  if (media.currentTime * clip.playbackHz >= clip.frames) media.pause();
  follow();
  if (!media.paused) requestAnimationFrame(animate);
}

function follow() {
  const frame = currentFrame();
  const step = frame * clip.stride;
  find("#play").textContent = media.paused ? "Play" : "Pause";
  find("#seek").value = frame;
  find("#position").textContent = `step ${step}${data.rateHz ? ` · ${(step / data.rateHz).toFixed(2)} s` : ""}`;
  find("#instruction").textContent = clip.instructions.findLast(([first]) => first <= step)?.[1] ?? "";
  for (const follower of followers) follower(frame);
}

/** Returns a figure with a line for each dimension. Its legend shows the values at the playhead, and hides lines. */
function plot({ name, labels, lines }) {
  const width = Math.max(1, clip.frames - 1);
  const colour = (number) => COLOURS[number % COLOURS.length];
  const paths = lines.map((_, number) => svg("path", { stroke: colour(number) }));
  const readouts = lines.map(() => html("output", {}));
  const playhead = svg("line", { class: "playhead", y1: 0, y2: 100 });
  const span = html("span", { class: "faint" });
  const hidden = new Set();

  function drawLines() {
    const values = lines.flatMap((line, number) => (hidden.has(number) ? [] : line)).filter((value) => value !== null);
    const low = values.reduce((a, b) => Math.min(a, b), Infinity);
    const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
    const y = (value) => (high > low ? 95 - (90 * (value - low)) / (high - low) : 50).toFixed(2);
    span.textContent = values.length ? `${short(low)} to ${short(high)}` : "";
    lines.forEach((line, number) => {
      const point = (value, x) => ((line[x - 1] ?? null) === null ? `M${x} ${y(value)}h0` : `L${x} ${y(value)}`);
      const points = hidden.has(number) ? [] : line.map((value, x) => (value === null ? "" : point(value, x)));
      paths[number].setAttribute("d", points.join(""));
    });
  }

  const legend = labels.map((label, number) => {
    const attributes = { type: "button", title: label, "aria-pressed": true, style: `border-color:${colour(number)}` };
    const button = html("button", attributes, html("span", {}, label), readouts[number]);
    button.onclick = () => {
      if (!hidden.delete(number)) hidden.add(number);
      button.setAttribute("aria-pressed", !hidden.has(number));
      drawLines();
    };
    return button;
  });
  const chart = canvas(width, ...paths, playhead);
  chart.onpointerdown = chart.onpointermove = (event) => {
    const box = chart.getBoundingClientRect();
    if (event.buttons) seek(Math.max(0, Math.round(((event.clientX - box.left) / box.width) * width)));
  };
  followers.push((frame) => {
    fill(playhead, { x1: frame, x2: frame }, []);
    readouts.forEach((readout, number) => (readout.textContent = short(lines[number][frame])));
  });
  drawLines();
  const caption = html("figcaption", {}, html("b", {}, name), span);
  const style = `--letters:${Math.max(...labels.map((label) => label.length))}`;
  return html("figure", { class: "plot" }, caption, chart, html("div", { class: "legend", style }, ...legend));
}

function load(chosen) {
  media.pause();
  [clip, followers] = [chosen, []];
  [...find("#tabs").children].forEach((tab, number) => tab.setAttribute("aria-pressed", data.clips[number] === clip));
  if (clip.video) {
    URL.revokeObjectURL(video.src);
    const bytes = Uint8Array.from(atob(clip.video), (character) => character.charCodeAt(0));
    video.src = URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
  }
  const thinned = clip.stride > 1 ? `, one in ${clip.stride} shown` : "";
  find("#clip-facts").textContent = `${clip.id}: ${counted(clip.steps, "step")}${thinned}`;
  find("#seek").max = clip.frames - 1;
  find("#plots").replaceChildren(...clip.plots.map(plot));
  seek(0);
}

function drawPlayer() {
  find("#episodes").hidden = !data.clips.length;
  for (const each of data.clips) {
    const label = `Episode ${each.index} · ${each.split}`;
    find("#tabs").append(html("button", { type: "button", onclick: () => load(each) }, label));
  }
  for (const [name, aspect] of data.cameras) {
    find("#camera-names").append(html("span", { style: `flex:${100 * aspect}` }, name.replace(/^observation\//, "")));
  }
  const aspect = data.cameras.reduce((sum, [, each]) => sum + each, 0);
  find("#player").classList.toggle("stacked", !aspect || aspect > 2.5);
  video.hidden = !aspect;
  video.style.aspectRatio = aspect;
  video.onclick = find("#play").onclick = togglePlay;
  video.onseeked = follow;
  find("#seek").oninput = (event) => seek(Number(event.target.value));
  if (data.clips.length) load(data.clips[0]);
}

drawHeader();
drawFindings();
drawPlayer();
drawDistributions();
drawFacts();
