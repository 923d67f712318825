// Loads the predictions, labels and features of the visible rounds, aggregated into buckets.

import { getJson } from "./api.js";

const MIN_BUCKET_PIXELS = 2;
const MAX_BUCKETS = 1000;

/** Returns the buckets of `response`: each is a span of rounds with the fields from `getFields(index)`. */
function listBuckets({ rounds, step }, count, getFields) {
  const getStart = (index) => Math.min(rounds.start + index * step, rounds.end);
  return Array.from({ length: count }, (_, index) => ({ start: getStart(index), end: getStart(index + 1), ...getFields(index) }));
}

export const findBucket = (buckets, round) => buckets.find(({ start, end }) => start <= round && round < end);

/** Returns the query for `view`. Its `step` is a power of two that divides `start`, so buckets do not change as the view scrolls. */
export function buildQuery(view, width) {
  const bucketCount = Math.min(width / MIN_BUCKET_PIXELS, MAX_BUCKETS);
  const step = 2 ** Math.max(Math.ceil(Math.log2((view.end - view.start) / bucketCount)), 0);
  return { start: Math.floor(Math.max(view.start, 0) / step) * step, end: Math.ceil(view.end / step) * step, step };
}

/** `featureQuery` has the parameters `top` and `device` of `GET /slices`. */
export async function loadViewData(query, featureQuery) {
  const [summary, slices] = await Promise.all([getJson("summary", query), getJson("slices", { ...query, ...featureQuery, points: 2 * MAX_BUCKETS })]);
  const [predictions, labels] = [summary.predictions, summary.labels].map((series) =>
    listBuckets(summary, series.length, (index) => ({ classes: {}, ...series[index] })).filter(({ total }) => total),
  );
  const features = slices.devices.flatMap(({ name: device, states, features }) =>
    features.map(({ name, usual, mean, min, max }) => ({
      name: `${device}.${name}`,
      usual,
      buckets: listBuckets(slices, states.length, (index) => ({ state: states[index], mean: mean[index], min: min[index], max: max[index] })),
    })),
  );
  return { predictions, labels, features, featureCount: slices.feature_count, isComplete: summary.complete && slices.complete };
}

/** Splits `items` between each two neighbours for which `isContinued(previous, next)` is false. */
export function splitIntoRuns(items, isContinued) {
  const runs = [];
  items.forEach((item, index) => (index && isContinued(items[index - 1], item) ? runs.at(-1).push(item) : runs.push([item])));
  return runs;
}

export const isAdjacent = (previous, next) => previous.end === next.start;

/** Returns the entries `[name, roundCount]` of a bucket's classes, most frequent first. */
export const listClasses = ({ classes }) => Object.entries(classes).sort(([, left], [, right]) => right - left);

/** Returns the spans whose buckets are all unfamiliar, or have the same rarest class. */
export function listSegments(predictions) {
  const getKey = (bucket) => (bucket.unfamiliar ? null : (listClasses(bucket).at(-1)?.[0] ?? bucket.start));
  const runs = splitIntoRuns(predictions, (previous, next) => isAdjacent(previous, next) && getKey(previous) === getKey(next));
  return runs.map((run) => ({ start: run[0].start, end: run.at(-1).end, buckets: run }));
}
