export const count = (number) => number.toLocaleString("en-US");

export const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;

export function duration(seconds) {
  const [size, unit] = seconds >= 0.9995 ? [1, "s"] : seconds >= 1e-4 ? [1e-3, "ms"] : [1e-6, "µs"];
  const value = seconds / size;
  return `${Number(value.toPrecision(value < 10 ? 2 : 3))} ${unit}`;
}
