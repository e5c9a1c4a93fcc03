// Data that is kept fresh by asking for it again and again.

// A slow answer is asked for less often, so that an open console never weighs on its server.
const REST_PER_WORK = 5;

export class Feed {
  value;
  error;
  #read;
  #interval;
  #watchers = new Set();
  #timer;
  #turn = 0;

  /** `read` is given the last value; `interval` gives milliseconds for the new one. */
  constructor(read, interval) {
    this.#read = read;
    this.#interval = interval;
  }

  /** Call `watcher` with the feed after each read, until `signal` aborts. */
  watch(watcher, signal) {
    this.#watchers.add(watcher);
    signal?.addEventListener("abort", () => this.#watchers.delete(watcher));
    if (this.#watchers.size === 1) this.refresh();
    else if (this.value || this.error) watcher(this);
  }

  async refresh() {
    clearTimeout(this.#timer);
    if (!this.#watchers.size) return;
    const [turn, start] = [++this.#turn, performance.now()];
    const outcome = await this.#read(this.value).then(
      (value) => ({ value, error: undefined }),
      (error) => ({ error }),
    );
    if (turn !== this.#turn) return;
    Object.assign(this, outcome);
    const rest = Math.max(this.#interval(this.value), REST_PER_WORK * (performance.now() - start));
    // A hidden tab gets no frames, so it stops asking.
    const again = () => turn === this.#turn && this.refresh();
    this.#timer = setTimeout(() => requestAnimationFrame(again), Math.min(rest, 30_000));
    for (const watcher of [...this.#watchers]) watcher(this);
  }
}
