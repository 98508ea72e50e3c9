"""The Prometheus metrics that `/metrics` exposes."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)  # seconds


class Metrics:
    """One server's collectors, in their own registry."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._add_counter("requests", "Finished requests. 499: client disconnected.", "route", "status")
        self.tokens = self._add_counter("tokens", "Tokens: prompt, cached (of those) or generated.", "model", "kind")
        self.request_seconds = self._add_histogram("request_seconds", "Time from a request's arrival to its end.")
        self.first_token_seconds = self._add_histogram("first_token_seconds", "Time from arrival to the first token.")
        self.requests_running = self._add_gauge("requests_running", "Requests that hold a concurrency slot.")
        self.requests_waiting = self._add_gauge("requests_waiting", "Requests in the queue.")
        self.models_loaded = self._add_gauge("models_loaded", "Base models in memory.")

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"ropewalk_{name}", description, labels, registry=self.registry)

    def _add_histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"ropewalk_{name}", description, ["model"], registry=self.registry, buckets=_LATENCY_BUCKETS)

    def _add_gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"ropewalk_{name}", description, registry=self.registry)
