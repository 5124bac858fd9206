"""What one version has served since it was loaded."""

from dataclasses import dataclass, field

from duolane.server.execution.dispatcher import Completion


@dataclass(slots=True)
class Tally:
    count: int = 0
    ns: int = 0


@dataclass(slots=True)
class Usage:
    """Times are summed over requests, except in `batches`."""

    answers: int = 0
    rows: int = 0
    input_ns: int = 0
    queue_ns: int = 0
    run_ns: int = 0
    output_ns: int = 0
    failures: Tally = field(default_factory=Tally)
    batches: dict[int, Tally] = field(default_factory=dict)  # by their rows
    last_run_ns: int = 0

    def count_answers(
        self, done: Completion, count: int, rows: int, arrived_ns: int, ready_ns: int, now_ns: int
    ) -> None:
        """Of `count` requests that ran together. The rows and times are their sums."""
        started_ns, ended_ns = done.started_ns, done.ended_ns
        self.answers += count
        self.rows += rows
        self.input_ns += ready_ns - arrived_ns
        self.queue_ns += count * started_ns - ready_ns
        self.run_ns += count * (ended_ns - started_ns)
        self.output_ns += now_ns - count * ended_ns
        if ended_ns != self.last_run_ns:  # a batch's members may be answered one after another
            self.last_run_ns = ended_ns
            batch = self.batches.get(done.batch_rows)
            if batch is None:
                batch = self.batches[done.batch_rows] = Tally()
            batch.count += 1
            batch.ns += ended_ns - started_ns

    def count_failure(self, total_ns: int) -> None:
        self.failures.count += 1
        self.failures.ns += total_ns
