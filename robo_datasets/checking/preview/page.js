"use strict";
// Draws the facts that page.py gathered. They hold users' text, so they only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const KINDS = {
  shared: ["Shared by splits", "bad"],
  duplicate: ["Duplicates", "warn"],
  nan: ["NaN", "bad"],
  blank: ["Blank camera", "bad"],
  frozen: ["Frozen camera", "bad"],
  repeats: ["Repeated frames", "warn"],
  rate: ["Other rate", "warn"],
  echo: ["Action is state", "warn"],
  still: ["No movement", "bad"],
  idle: ["Idle steps", "warn"],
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
const button = (label, onclick) => html("button", { type: "button", onclick }, label);
const entry = (label, ...body) => html("div", { class: "finding" }, label, html("div", {}, ...body));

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
  const warnings = data.notes.filter(([kind]) => kind === "warning").map(([, text]) => text);
  const skipped = data.skipped.reduce((sum, [count]) => sum + count, 0);
  const scope = data.split === "all" ? "" : ` in split ${data.split}`;
  const faults = [
    data.findings.length && counted(data.findings.length, "finding") + scope,
    skipped && counted(skipped, "skipped episode"),
    warnings.length && counted(warnings.length, "build warning"),
  ].filter(Boolean);
  const isGrave = data.findings.some(({ kind }) => KINDS[kind][1] === "bad");
  find("#verdict").className = isGrave ? "bad" : faults.length ? "warn" : "good";
  find("#verdict").append(
    faults.length
      ? `${new Intl.ListFormat("en-GB").format(faults)} to weigh before training`
      : `The checks found nothing wrong${scope}`,
  );
  const row = (label, ...body) => entry(html("span", { class: "tag warn" }, label), ...body);
  for (const [count, ids, reason] of data.skipped) {
    find("#build-faults").append(row(`${whole(count)} skipped`, html("p", {}, reason), faint(ids)));
  }
  for (const text of warnings) find("#build-faults").append(row("Warning", html("p", {}, text)));
  const totals = {
    Episodes: whole(data.episodes),
    Steps: whole(data.steps),
    Rate: data.rateHz ? `${short(data.rateHz)} Hz` : "not stated",
    ...(data.rateHz && { Duration: duration(data.seconds) }),
    Cameras: data.cameras.length,
  };
  for (const [name, value] of Object.entries(totals)) {
    find("#totals").append(html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  }
}

function drawFindings() {
  if (!data.findings.length) find("#findings").append(html("p", {}, "None in the episodes that were checked."));
  for (const { kind, text, episodes, groups, copies } of data.findings) {
    const numbers = new Set(parse(episodes));
    const body = [html("p", {}, text), faint(`Episode${numbers.size === 1 ? "" : "s"} `, html("code", {}, episodes))];
    if (groups.length) body.push(faint(`Identical: ${groups.map((group) => group.join(" = ")).join(", ")}`));
    const actions = html("p", { class: "actions" });
    if (kind === "idle") actions.append(button("Trim them", () => ((find("#trim").checked = true), mark([], true))));
    if (copies) actions.append(button("Mark the copies", () => mark(parse(copies), true)));
    else if (numbers.size < data.episodes) {
      const label = numbers.size === 1 ? "Mark it" : `Mark all ${whole(numbers.size)}`;
      actions.append(button(label, () => mark(numbers, true)));
    }
    const clip = data.clips.find(({ index }) => numbers.has(index));
    if (clip) actions.append(html("a", { href: "#episodes", onclick: () => load(clip) }, `Show episode ${clip.index}`));
    find("#findings").append(entry(tag(kind, KINDS[kind][0]), ...body, actions));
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
  const origin = Object.entries(data.about).filter(([, value]) => value);
  features.append(html("h3", {}, "Origin"), table([], [...origin, ...data.conventions, ...data.notes]));
  find("#sampling").append(html("ul", {}, ...data.sampling.map((line) => html("li", {}, line))));
}

// Marks

/** Reads "3,7:9" as pairs of a start and a stop. */
function spans(text) {
  return text.split(",").filter((part) => part.trim()).map((part) => {
    const [match, start, colon, stop] = /^\s*(\d*)\s*(:?)\s*(\d*)\s*$/.exec(part) ?? [];
    if (!match || (stop && !colon)) throw new Error(`Cannot read “${part}” as episodes. Write them as in 3,7:9.`);
    return [Number(start), colon ? Number(stop || Infinity) : Number(start) + 1, part];
  });
}

const range = ([start, stop]) => Array.from({ length: stop - start }, (_, offset) => start + offset);
const EPISODES = spans(data.indices).flatMap(range);
let marked = new Set();

/** Returns the place in EPISODES of the first that is not below a number. */
function place(number) {
  let [low, high] = [0, EPISODES.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (EPISODES[middle] < number) low = middle + 1;
    else high = middle;
  }
  return low;
}

function parse(text) {
  return spans(text).flatMap(([start, stop, part]) => {
    const found = EPISODES.slice(place(start), place(stop));
    if (!found.length) throw new Error(`This dataset has no episode ${part}.`);
    return found;
  });
}

function spell(numbers) {
  const runs = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === number) runs.at(-1)[1]++;
    else runs.push([number, number + 1]);
  }
  return runs.map(([start, stop]) => (stop === start + 1 ? start : `${start}:${stop}`)).join(",");
}

function mark(numbers, isOn) {
  for (const number of numbers) marked[isOn ? "add" : "delete"](number);
  find("#marked").value = spell(marked);
  drawCommand();
}

/** Only digits and a checked name are added to the start of the command, which Python quoted. */
function drawCommand() {
  const [name, trim, state] = [find("#new-name").value.trim(), find("#trim").checked, find("#fix-state")];
  let command = "";
  try {
    marked = new Set(parse(find("#marked").value));
    if (marked.size === EPISODES.length) throw new Error("Every episode is marked, so none would be left.");
    if (!/^[a-z][a-z0-9_]*$/.test(name) || name === data.name) {
      throw new Error("Give a new name of lower-case letters, digits and _, which starts with a letter.");
    }
    const flags = `${marked.size ? ` --exclude ${spell(marked)}` : ""}${trim ? " --trim-idle" : ""}`;
    command = flags && `${data.command[0]} --name ${name}${flags}`;
    state.className = "faint";
    state.textContent = command
      ? `This keeps ${whole(EPISODES.length - marked.size)} of ${counted(EPISODES.length, "episode")} in a new dataset.`
      : "Mark episodes here, at a finding or in the player, to get the command.";
  } catch (error) {
    [state.className, state.textContent] = ["bad", error.message];
  }
  [find("#command").textContent, find("#run").hidden, find("#copy").textContent] = [command, !command, "Copy"];
  find("#mark").checked = marked.has(clip?.index);
  data.clips.forEach(({ index }, n) => find("#tabs").children[n].classList.toggle("marked", marked.has(index)));
}

function drawFix() {
  find("#new-name").value = data.command[1];
  find("#choices").oninput = drawCommand;
  find("#mark").onchange = (event) => mark([clip.index], event.target.checked);
  find("#copy").onclick = async () => {
    getSelection().selectAllChildren(find("#command"));
    const isCopied = await navigator.clipboard?.writeText(find("#command").textContent).then(() => true, () => false);
    find("#copy").textContent = isCopied ? "Copied" : "Press Ctrl+C";
  };
  drawCommand();
}
