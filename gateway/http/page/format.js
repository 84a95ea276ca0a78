// Writes numbers, durations and times for people.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;
export const words = (name) => name.replaceAll("_", " ");

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds >= 1) return `${Number(seconds.toFixed(1))} s`;
  const ms = seconds * 1000;
  return `${Number(ms.toFixed(ms < 10 ? 1 : 0))} ms`;
}

export const clockTime = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");
