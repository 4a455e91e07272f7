// Plays an episode with plots that follow it. This comes after page.js in one script, and starts the drawing.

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
const alone = new Map(); // The lines chosen in each field's plot, which outlast a change of episode.
let followers = []; // Each moves one plot to a frame.

const currentFrame = () => Math.min(clip.frames - 1, Math.floor(media.currentTime * clip.playbackHz));
const moment = (frame) => `step ${frame * clip.stride}${clip.seconds ? ` · ${clip.seconds[frame].toFixed(2)} s` : ""}`;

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
  find("#position").textContent = moment(frame);
  find("#instruction").textContent = clip.instructions.findLast(([first]) => first <= step)?.[1] ?? "";
  for (const follower of followers) follower(frame);
}

/** Returns a figure with a line for each dimension. Its legend shows the values at the playhead, and chooses lines. */
function plot({ name, labels, lines }) {
  const width = Math.max(1, clip.frames - 1);
  const colour = (number) => COLOURS[number % COLOURS.length];
  const paths = lines.map((_, number) => svg("path", { stroke: colour(number) }));
  const readouts = lines.map(() => html("output", {}));
  const playhead = svg("line", { class: "playhead", y1: 0, y2: 100 });
  const scale = html("div", { class: "y-axis" });
  if (!alone.has(name)) alone.set(name, new Set());
  const chosen = alone.get(name);
  const isShown = (number) => !chosen.size || chosen.has(number);

  function drawLines() {
    const values = lines.flatMap((line, number) => (isShown(number) ? line : [])).filter((value) => value !== null);
    const low = values.reduce((a, b) => Math.min(a, b), Infinity);
    const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
    const y = (value) => (high > low ? 95 - (90 * (value - low)) / (high - low) : 50).toFixed(2);
    const digits = short(low) === short(high) ? 7 : 4;
    const ticks = high > low ? [high, low] : values.slice(0, 1);
    scale.replaceChildren(...ticks.map((value) => html("span", {}, short(value, digits))));
    lines.forEach((line, number) => {
      const point = (value, x) => ((line[x - 1] ?? null) === null ? `M${x} ${y(value)}h0` : `L${x} ${y(value)}`);
      const points = isShown(number) ? line.map((value, x) => (value === null ? "" : point(value, x))) : [];
      paths[number].setAttribute("d", points.join(""));
      legend[number].setAttribute("aria-pressed", isShown(number));
    });
  }

  const legend = labels.map((label, number) => {
    const key = html("button", { type: "button", style: `border-color:${colour(number)}` });
    key.append(html("span", {}, label), readouts[number]);
    key.onclick = ({ shiftKey, ctrlKey, metaKey }) => {
      if (!(shiftKey || ctrlKey || metaKey) && !(chosen.size === 1 && chosen.has(number))) chosen.clear();
      if (!chosen.delete(number)) chosen.add(number);
      drawLines();
    };
    key.onpointerenter = key.onfocus = () => paths[number].classList.toggle("lit", isShown(number));
    key.onpointerleave = key.onblur = () => paths[number].classList.remove("lit");
    return key;
  });
  const chart = canvas(width, ...paths, playhead);
  chart.onpointermove = (event) => {
    const box = chart.getBoundingClientRect();
    const frame = Math.round(((event.clientX - box.left) / box.width) * width);
    if (chart.hasPointerCapture(event.pointerId)) seek(Math.max(0, Math.min(frame, clip.frames - 1)));
  };
  chart.onpointerdown = (event) => {
    event.preventDefault(); // Or the drag selects text.
    chart.setPointerCapture(event.pointerId);
    chart.onpointermove(event);
  };
  followers.push((frame) => {
    fill(playhead, { x1: frame, x2: frame }, []);
    readouts.forEach((readout, number) => (readout.textContent = short(lines[number][frame])));
  });
  drawLines();
  const ends = [0, clip.frames - 1].map((frame) => html("span", {}, moment(frame)));
  const axes = html("div", { class: "axes" }, scale, chart, html("div", { class: "x-axis" }, ...ends));
  const style = `--letters:${Math.max(...labels.map((label) => label.length))}`;
  const caption = html("figcaption", {}, html("b", {}, name));
  return html("figure", { class: "plot" }, caption, axes, html("div", { class: "legend", style }, ...legend));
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
  const faster = clip.speed > 1 ? `, played ${short(clip.speed, 2)} times as fast` : "";
  find("#clip-facts").textContent = `${clip.id}: ${counted(clip.steps, "step")}${thinned}${faster}`;
  find("#mark").checked = marked.has(clip.index);
  find("#seek").max = clip.frames - 1;
  find("#plots").replaceChildren(...clip.plots.map(plot));
  seek(0);
}

function drawPlayer() {
  find("#episodes").hidden = !data.clips.length;
  for (const each of data.clips) {
    find("#tabs").append(button(`Episode ${each.index} · ${each.split}`, () => load(each)));
  }
  for (const [name, aspect] of data.cameras) {
    find("#camera-names").append(html("span", { style: `flex:${100 * aspect}` }, name.replace(/^observation\//, "")));
  }
  const aspect = data.cameras.reduce((sum, [, each]) => sum + each, 0);
  find("#player").classList.toggle("stacked", !aspect || aspect > 2.5);
  find("#stage").style.setProperty("--aspect", aspect);
  video.hidden = !aspect;
  if (data.unplotted.length) find("#unplotted").append(`Not plotted, for lack of room: ${data.unplotted.join(", ")}.`);
  video.onclick = find("#play").onclick = togglePlay;
  video.onseeked = follow;
  find("#seek").oninput = (event) => seek(Number(event.target.value));
  if (data.clips.length) load(data.clips[0]);
}

drawHeader();
drawFindings();
drawPlayer();
drawFix();
drawDistributions();
drawFacts();
