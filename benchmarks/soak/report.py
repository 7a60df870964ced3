"""What a soak did, and whether it passed."""

from collections import Counter
from dataclasses import dataclass

from benchmarks.rig.memory import Trend
from benchmarks.soak.counters import Counters
from benchmarks.soak.faults import Fault, FaultInjector
from benchmarks.soak.traffic import Traffic

MEMORY_SECONDS = 120  # a shorter run is all warm-up
_SCRAPE_LAG_SECONDS = 1.5


@dataclass(frozen=True)
class Report:
    seconds: float
    traffic: Traffic
    faults: FaultInjector
    counters: Counters
    trends: list[Trend]
    migrations: int  # by the routers' count
    tracebacks: list[str]

    def problems(self) -> list[str]:
        found = [*self.traffic.problems, *self.faults.problems]
        found += [f"The log of {name} has a traceback." for name in self.tracebacks]
        if not self.traffic.moved:
            found.append("No fault moved a request, so the run shows nothing.")
        if self.seconds >= MEMORY_SECONDS:
            found += [f"{each.name} grew: {each}." for each in self.trends if not each.is_flat]
        return found

    def rows(self) -> list[tuple[str, str]]:
        traffic, total = self.traffic, self.counters.total
        dealt = Counter(map(_label, self.faults.injected))
        hits = Counter(_label(fault) for fault in self.faults.injected if self._has_hit(fault))
        note = "" if self.seconds >= MEMORY_SECONDS else " (too short to judge)"
        return [
            ("answered whole", f"{traffic.answered.total()} ({_listed(traffic.answered)})"),
            *((name, str(traffic.counts[name])) for name in ("failed", "changed")),
            *((name, str(traffic.counts[name])) for name in ("hung up", "aborted")),
            *((name, f"{dealt[name]}, of which {hits[name]} hit") for name in sorted(dealt)),
            ("migrations", str(self.migrations)),
            ("failed pulls", str(total("transfer_failures_total"))),
            ("retractions", str(total("retractions_total"))),
            ("tokens from a host tier", str(total("cache_hit_tokens_total", "host"))),
            ("flushes", _listed(self.faults.flushes)),
            *((f"memory of {trend.name}", f"{trend}{note}") for trend in self.trends),
        ]

    def _has_hit(self, fault: Fault) -> bool:
        """A request that was running then migrated or, for a prefill worker, a pull failed."""
        if fault.kind == "stutter" or (fault.kind, fault.worker.role) == ("drain", "prefill"):
            return fault.found_it_busy  # its requests stay where they are
        if fault.worker.role == "decode":
            return any(sent < fault.ended_at and fault.at < end for sent, end in self.traffic.moved)
        latest = fault.ended_at + _SCRAPE_LAG_SECONDS
        return any(fault.at < seen < latest for seen in self.counters.failed_pull_times)


def _label(fault: Fault) -> str:
    return f"{fault.worker.role} worker: {fault.kind}"


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
