"""What `/metrics` tells Prometheus."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keras_llm.generation.base import BaseScheduler
from keras_llm.generation.scheduler import Scheduler

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "keras_llm", "registry": self.registry}
        self.requests = Counter("requests", "Responses.", ["route", "status"], **own)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of prompts.", **own)
        self.generated_tokens = Counter("generated_tokens", "New tokens.", **own)
        self.running = Gauge("rows_running", "Rows in the batch.", **own)
        self.waiting = Gauge("rows_waiting", "Rows that wait, or are being read.", **own)
        self.cache_budget = Gauge("kv_cache_budget_bytes", "kv_cache_memory.", **own)
        self.cache_used = Gauge("kv_cache_used_bytes", "By requests and kept prefixes.", **own)
        self.preemptions = Gauge("preemptions", "Times that a row made room for others.", **own)
        self.first_token = Histogram(
            "time_to_first_token_seconds", "From joining the queue.", buckets=_SECONDS, **own
        )

    def watch(self, schedulers: Sequence[BaseScheduler]) -> None:
        """The gauges add them up."""
        paged = [each for each in schedulers if isinstance(each, Scheduler)]
        self.running.set_function(lambda: sum(each.running() for each in schedulers))
        self.waiting.set_function(lambda: sum(len(s.requests()) - s.running() for s in schedulers))
        self.cache_budget.set_function(lambda: sum(each.budget.bytes for each in paged))
        self.cache_used.set_function(lambda: sum(each.manager.used() for each in paged))
        self.preemptions.set_function(lambda: sum(each.preemptions for each in paged))

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def noting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    # A route, and not the path: a client could make up any number of those.
                    route = getattr(scope.get("route"), "path", "other")
                    self.requests.labels(route, message["status"]).inc()
                await send(message)

            await app(scope, receive, noting)

        return counted
