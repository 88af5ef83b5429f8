"""Health, metrics, and OVMS's routes for the state of its configuration."""

import logging

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ovserve.catalog.scanning import Candidate
from ovserve.errors import ModelError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.model import Model, State
from ovserve.protocols.errors import Failure, describe
from ovserve.protocols.http import Json, json_response
from ovserve.protocols.openapi import described

logger = logging.getLogger(__name__)
# An orchestrator's probes carry no key, and these tell nothing about the models.
PROBES = ("/health", "/v2/health/live", "/v2/health/ready")
_OVMS_STATES: dict[State, str] = {
    "ready": "AVAILABLE",
    "sleeping": "AVAILABLE",
    "loading": "LOADING",
    "failed": "LOADING",
    "unloaded": "END",
}


class OperationsAdapter:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get("/v1/config", self._config),
            web.post("/v1/config/reload", self._reload),
        ]

    def error_body(self, failure: Failure) -> Json:
        return {"error": failure.message}

    @described("Say whether the server is ready")
    async def _health(self, _request: web.Request) -> web.Response:
        return json_response({"status": "ok"}) if self._host.ready else json_response({"status": "unavailable"}, 503)

    @described("Give metrics for Prometheus")
    async def _metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=self._host.metrics.text(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    @described("Give each version's state")
    async def _config(self, _request: web.Request) -> web.Response:
        return json_response(self._statuses())

    @described("Look for changes on disk")
    async def _reload(self, _request: web.Request) -> web.Response:
        try:
            changed = await self._host.scan()
        except ModelError as error:
            logger.warning("%s The models stay as they were.", error)
            raise web.HTTPPreconditionFailed(
                text="The configuration is not valid; the server's log says why."
            ) from error
        await self._host.settled()
        return json_response(self._statuses(), 201 if changed else 200)

    def _statuses(self) -> Json:
        return {
            name: {"model_version_status": [_status(model, candidate) for candidate in model.listed]}
            for name, model in self._host.models.items()
        }


def _status(model: Model, candidate: Candidate) -> Json:
    state, error = model.state(candidate)
    status = {"error_code": "UNKNOWN" if error else "OK", "error_message": describe(error).message if error else "OK"}
    return {"version": str(candidate.number), "state": _OVMS_STATES[state], "status": status}
