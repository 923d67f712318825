// Selects a span of the timeline with a mouse, a finger or the keyboard.

const DRAG_THRESHOLD_PIXELS = 5;
/** Shift and an arrow key move one end of the selection by this fraction of the view. */
const KEY_STEP_FRACTION = 1 / 60;

export class SpanSelector {
  #element;
  #timeline;
  /** The state of the pointer while it is down. */
  #drag = null;
  /** The end of the selection that Shift and an arrow key do not move. */
  #anchorRound = null;

  constructor(element, timeline) {
    this.#element = element;
    this.#timeline = timeline;
    element.onpointerdown = (event) => this.#handlePointerDown(event);
    element.onpointermove = (event) => this.#handlePointerMove(event);
    element.onpointerup = () => this.#handlePointerUp();
    element.onpointercancel = () => (this.#drag = null);
    element.onpointerleave = element.onblur = () => timeline.showRound(null);
    element.onkeydown = (event) => this.#handleKeyDown(event);
  }

  get isDragging() {
    return Boolean(this.#drag);
  }

  #clampRound(round) {
    const { start, end } = this.#timeline.view;
    return Math.max(0, start, Math.min(round, end - 1));
  }

  #getRoundAtPointer({ clientX }) {
    const { left, width } = this.#element.getBoundingClientRect();
    const { start, end } = this.#timeline.view;
    return this.#clampRound(start + Math.floor(((clientX - left) / width) * (end - start)));
  }

  #selectBetween(anchorRound, round) {
    this.#anchorRound = anchorRound;
    this.#timeline.selectSpan({ start: Math.min(anchorRound, round), end: Math.max(anchorRound, round) + 1 });
    this.#timeline.showRound(round);
  }

  #handlePointerDown(event) {
    if (event.button || !this.#timeline.view) return;
    this.#element.setPointerCapture(event.pointerId);
    this.#drag = { startX: event.clientX, startRound: this.#getRoundAtPointer(event), hasMoved: false };
  }

  #handlePointerMove(event) {
    if (!this.#timeline.view) return;
    const [drag, round] = [this.#drag, this.#getRoundAtPointer(event)];
    if (drag && (drag.hasMoved ||= Math.abs(event.clientX - drag.startX) >= DRAG_THRESHOLD_PIXELS)) this.#selectBetween(drag.startRound, round);
    else this.#timeline.showRound(round);
  }

  #handlePointerUp() {
    if (this.#drag?.hasMoved === false) this.#timeline.selectSegment(this.#drag.startRound);
    this.#drag = null;
  }

  #handleKeyDown(event) {
    const { view, selection, lastPredictedRound } = this.#timeline;
    if (event.key === "Escape") return this.#timeline.selectSpan(null);
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || !view || event.altKey) return;
    event.preventDefault();
    if (!event.shiftKey) {
      const nextRound = selection && (direction < 0 ? selection.start - 1 : selection.end);
      return this.#timeline.selectSegment(this.#clampRound(nextRound ?? lastPredictedRound));
    }
    const [first, last] = selection ? [selection.start, selection.end - 1] : [lastPredictedRound, lastPredictedRound];
    const [anchorRound, movedRound] = this.#anchorRound === last ? [last, first] : [first, last];
    this.#selectBetween(anchorRound, this.#clampRound(movedRound + direction * Math.ceil(KEY_STEP_FRACTION * (view.end - view.start))));
  }
}
