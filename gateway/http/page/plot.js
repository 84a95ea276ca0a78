// Draws one plot over time, as SVG.

import { element, withAttributes } from "./dom.js";
import { clockTime } from "./format.js";

const HEIGHT = 112;
const MARGIN = { top: 8, right: 6, bottom: 20, left: 52 };
const TIME_STEPS_S = [10, 20, 30, 60, 120, 300, 600, 900];
const MIN_LABEL_SPACING = 70;
const ROUND_TOPS = [1, 2, 4, 6, 8, 10];

function svg(tag, attributes, ...children) {
  const node = withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  node.append(...children);
  return node;
}

/** Returns the least round number that is at least `value`. Its half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return ROUND_TOPS.find((top) => top * power >= value * (1 - 1e-9)) * power;
}

/** Returns the time at this distance from a plot's left edge. */
export function timeAt(offset, { width, start, end }) {
  const share = (offset - MARGIN.left) / (width - MARGIN.left - MARGIN.right);
  return share < 0 || share > 1 ? null : start + share * (end - start);
}

function valueAxis(top, y, width, format) {
  return [0, top / 2, top].flatMap((value) => [
    svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
    svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
}

function timeAxis({ width, start, end }, x) {
  const step = TIME_STEPS_S.find((seconds) => x(start + seconds) - x(start) >= MIN_LABEL_SPACING) ?? end - start;
  const labels = [];
  for (let time = Math.ceil(start / step) * step; x(time) < width - MIN_LABEL_SPACING / 3; time += step) {
    const text = step < 60 ? clockTime(time) : clockTime(time).slice(0, -3);
    labels.push(svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": "middle" }, text));
  }
  return labels;
}

/** Each sample is a level over its interval. The line breaks where no sample covers the time. */
function stepPath(samples, x, y) {
  let reached = -Infinity;
  const moves = samples.map(({ start, end, value }) => {
    const isJoined = start - reached < (end - start) / 2;
    reached = end;
    return `${isJoined ? `V${y(value)}` : `M${x(start)} ${y(value)}`}H${x(end)}`;
  });
  return moves.join("");
}

function legend(series, format, time) {
  return series.map(({ name, className, samples }) => {
    const sample = time === null ? samples.at(-1) : samples.find(({ start, end }) => start <= time && time <= end);
    return element("span", "", element("i", className), `${name} `, element("b", "", sample ? format(sample.value) : "–"));
  });
}

/**
 * `chart` has a `title`, a `format` for its values, the `leastTop` of its axis, and `series`.
 * A series has a `name`, a `className`, and `samples` of a `value` from `start` to `end`.
 * `frame` has the `width`, the `start` and `end` times, the `marks`, and the `pointedTime` or null.
 */
export function plot({ title, format, leastTop, series }, frame) {
  const { width, start, end, marks, pointedTime } = frame;
  const top = roundUp(Math.max(leastTop, ...series.flatMap(({ samples }) => samples.map(({ value }) => value))));
  const bottom = HEIGHT - MARGIN.bottom;
  const round = (pixels) => Math.round(pixels * 10) / 10;
  const x = (time) => round(MARGIN.left + (Math.max(0, time - start) / (end - start)) * (width - MARGIN.left - MARGIN.right));
  const y = (value) => round(bottom - (value / top) * (bottom - MARGIN.top));
  const rule = (time, className, ...children) => svg("line", { class: className, x1: x(time), x2: x(time), y1: 0, y2: bottom }, ...children);
  const drawing = svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": `${title} over time` },
    ...valueAxis(top, y, width, format),
    ...timeAxis(frame, x),
    ...marks.map((mark) => rule(mark.time, `mark ${mark.kind}`, svg("title", {}, mark.text))),
    ...series.map(({ className, samples }) => svg("path", { class: className, d: stepPath(samples, x, y) })),
    ...(pointedTime === null ? [] : [rule(pointedTime, "pointer")]),
  );
  const caption = element("figcaption", "legend", element("h3", "", title, pointedTime !== null && ` at ${clockTime(pointedTime)}`), ...legend(series, format, pointedTime));
  return element("figure", "", caption, drawing);
}
