"""Gives Ray Serve the ranking of `affinity`. Each caller of a role has a router of its own."""

import math
import time
from dataclasses import dataclass
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from ovserve.cluster.affinity import PrefixHash, ReplicaState, prefix_hashes, rank

REPORT_SECONDS = 1
_LAG_SECONDS = 3 * REPORT_SECONDS


@dataclass
class _Sent:
    """A request's prefixes count as cached from when it is sent, until a report can have told of them."""

    replica: ReplicaID
    hashes: set[PrefixHash]
    expires: float
    ended: bool = False


class CacheRouter(RequestRouter):
    def initialize_state(self, *, batch: int, by_cache: bool) -> None:  # type: ignore[override]
        self._batch, self._by_cache = batch, by_cache
        self._sent: dict[str, _Sent] = {}
        self._chosen_at: dict[ReplicaID, float] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        now, hint = time.monotonic(), pending_request.kwargs["hint"]
        self._sent = {request: sent for request, sent in self._sent.items() if sent.expires > now}
        self._chosen_at = {r.replica_id: self._chosen_at.get(r.replica_id, 0) for r in candidate_replicas}
        # Equals take turns.
        replicas = {
            replica.replica_id.unique_id: replica
            for replica in sorted(candidate_replicas, key=lambda replica: self._chosen_at[replica.replica_id])
        }
        ranked = [replicas[replica.name] for replica in rank(hint, list(map(self._describe, replicas.values())))]
        # It is noted now, as the next request may be routed before this one has been accepted.
        hashes = prefix_hashes(hint.keys, hint.salt, hint.boundaries) if self._by_cache else set()
        self._sent[pending_request.metadata.internal_request_id] = _Sent(
            ranked[0].replica_id, hashes, now + _LAG_SECONDS
        )
        self._chosen_at[ranked[0].replica_id] = now
        return [[replica] for replica in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if sent := self._sent.get(pending_request.metadata.internal_request_id):
            sent.replica, sent.expires = replica_id, sent.expires if sent.ended else math.inf

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if sent := self._sent.get(internal_request_id):
            sent.ended, sent.expires = True, time.monotonic() + _LAG_SECONDS

    def _describe(self, replica: RunningReplica) -> ReplicaState:
        sent = [sent for sent in self._sent.values() if sent.replica == replica.replica_id]
        reported = replica.routing_stats.get("hashes", ()) if self._by_cache else ()
        # Ray's own count includes other callers' requests, but lags.
        load = max(sum(not one.ended for one in sent), self.replica_queue_len_cache.get(replica.replica_id) or 0)
        return ReplicaState(
            replica.replica_id.unique_id, frozenset(reported).union(*(s.hashes for s in sent)), load, self._batch
        )
