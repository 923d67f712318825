// Formats numbers and times. An unknown value is formatted as a dash.

const withFallback = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const createDigitFormat = (digits) => new Intl.NumberFormat("en", { maximumSignificantDigits: digits }).format;

export const formatCount = withFallback(new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format);
export const formatNumber = withFallback(createDigitFormat(4));
export const formatShortNumber = withFallback(createDigitFormat(3));
export const formatPercent = withFallback((fraction) => `${(100 * fraction).toFixed(1)}%`);
export const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const compareNames = new Intl.Collator([], { numeric: true }).compare;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** `units` maps each unit's symbol to its size, in ascending order. */
function createUnitFormat(units, formatValue = formatShortNumber) {
  const entries = Object.entries(units);
  return withFallback((value) => {
    const [symbol, size] = entries.findLast(([, size]) => Math.abs(value) >= size) ?? entries[0];
    return `${formatValue(value / size)} ${symbol}`;
  });
}

export const formatBytes = createUnitFormat({ B: 1, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 });
export const formatDuration = createUnitFormat({ ms: 1e-3, s: 1, min: 60, h: 3600, d: 86400 });
const formatWholeDuration = createUnitFormat({ s: 1, min: 60, h: 3600, d: 86400 }, Math.round);

/** Formats both bounds with three significant digits, or with as many as it takes to show their difference. */
export function formatRange(low, high) {
  const digits = Math.ceil(Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low))) + 2;
  return [low, high].map(createDigitFormat(Math.min(Math.max(digits || 0, 3), 7))).join(" to ");
}

/** Formats a tick of an axis whose ticks are `step` apart, in few characters. */
export function formatAxisNumber(value, step) {
  const maximumSignificantDigits = Math.min(Math.max(Math.ceil(Math.log10(Math.abs(value) / step)) + 1, 1), 7);
  const notation = value && Math.abs(value) < 1e-3 ? "scientific" : Math.abs(value) < 1e4 ? "standard" : "compact";
  return new Intl.NumberFormat("en", { notation, maximumSignificantDigits, useGrouping: false }).format(value);
}

/** Converts between rounds and local times. A replay has virtual time, so it shows round numbers. */
export class RoundClock {
  constructor({ clock, replay }) {
    this.isVirtual = Boolean(replay);
    this.period = clock.period;
    this.currentRound = clock.round;
    this.currentRoundStartMs = Date.parse(clock.time);
  }

  toDate(round) {
    return new Date(Math.round(this.currentRoundStartMs + (round - this.currentRound) * this.period * 1000));
  }

  toRound(date) {
    return this.currentRound + Math.floor((date - this.currentRoundStartMs) / 1000 / this.period);
  }

  /** Returns the round, possibly fractional, from which the ticks of an axis are counted: local midnight. */
  findTickOrigin() {
    const midnightMs = new Date(this.currentRoundStartMs).setHours(0, 0, 0, 0);
    return this.isVirtual ? 0 : this.currentRound + (midnightMs - this.currentRoundStartMs) / 1000 / this.period;
  }

  /** Uses the shortest format that distinguishes ticks that are `stepRounds` apart. */
  formatTick(round, stepRounds = 1) {
    if (this.isVirtual) return formatCount(round);
    const date = this.toDate(round);
    const stepSeconds = stepRounds * this.period;
    const day = date.toLocaleDateString([], { day: "numeric", month: "short" });
    if (stepSeconds >= 86400) return day;
    const time = date.toLocaleTimeString([], { hourCycle: "h23", timeStyle: stepSeconds < 60 ? "medium" : "short" });
    return date.toDateString() === this.toDate(this.currentRound).toDateString() ? time : `${day} ${time}`;
  }

  formatRound(round) {
    return this.isVirtual ? `round ${formatCount(round)}` : this.formatTick(round);
  }

  formatSpan({ start, end }) {
    if (end - start === 1) return this.formatRound(start);
    if (this.isVirtual) return `rounds ${formatCount(start)} to ${formatCount(end - 1)}`;
    return `${this.formatTick(start)} to ${this.formatTick(end)}`;
  }

  formatWholeLength(roundCount) {
    return this.isVirtual ? formatQuantity(roundCount, "round") : formatWholeDuration(roundCount * this.period);
  }

  formatLength(roundCount) {
    return this.isVirtual ? formatQuantity(roundCount, "round") : formatDuration(roundCount * this.period);
  }
}
