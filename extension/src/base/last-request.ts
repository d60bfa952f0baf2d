/** Requests to the kernel, of which only the last is heard, whether it is answered or fails. */
import type { Host } from "./view";

/** Stepping through nodes with the keys should not queue a replay for each. */
const DELAY_MS = 150;

export class LastRequest {
  private turn = 0;

  constructor(private host: Host) {}

  /** Forgets what is waiting or under way. */
  cancel(): void {
    this.turn += 1;
  }

  /** Calls `ask` in a moment, unless something newer comes first. */
  soon(ask: () => unknown): void {
    const turn = ++this.turn;
    setTimeout(() => turn === this.turn && ask(), DELAY_MS);
  }

  async send<Answer>(
    name: string,
    args: Record<string, unknown>,
    show: (answer: Answer) => void,
    refuse: (message: string) => void,
  ): Promise<void> {
    const turn = ++this.turn;
    try {
      const answer = await this.host.request?.<Answer>(name, args);
      if (answer && turn === this.turn) show(answer);
    } catch (error) {
      if (turn === this.turn) refuse((error as Error).message);
    }
  }
}
