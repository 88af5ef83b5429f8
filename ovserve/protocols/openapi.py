"""The server's description of itself, made from the routes and from the types that their bodies are checked against."""

import re
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ovserve.protocols.errors import Failure
from ovserve.protocols.http import Adapter, Json, json_response

F = TypeVar("F", bound=Callable[..., Any])
_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_REFERENCE = "#/components/schemas/{name}"
_SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def described(summary: str, *body: type) -> Callable[[F], F]:
    """A body has the fields of all these structs. Where two have one field, the later describes it."""

    def mark(handler: F) -> F:
        vars(handler).update(summary=summary, body=body)
        return handler

    return mark


class OpenApiAdapter:
    def __init__(self, adapters: list[Adapter], open_paths: tuple[str, ...]) -> None:
        self._adapters, self._open_paths = adapters, open_paths

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/openapi.json", self._describe)]

    def error_body(self, failure: Failure) -> Json:
        return {"error": failure.message}

    @described("This description")
    async def _describe(self, _request: web.Request) -> web.Response:
        routes = [(route, adapter) for adapter in self._adapters for route in adapter.routes()]
        kinds = list({kind: None for route, _ in routes for kind in _marks(route)["body"]})
        references, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
        structs = {kind: schemas[ref["$ref"].rpartition("/")[2]] for kind, ref in zip(kinds, references, strict=True)}
        paths: Json = {}
        for route, adapter in routes:
            operation: Json = _operation(route, adapter, structs) | (
                {"security": []} if route.path in self._open_paths else {}
            )
            paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
        return json_response(
            {
                "openapi": "3.1.0",
                "info": {"title": "ovserve", "version": metadata.version("ovserve")},
                "paths": paths,
                "security": [{}, *({name: []} for name in _SECURITY)],
                "components": {"schemas": schemas, "securitySchemes": _SECURITY},
            }
        )


def _marks(route: web.RouteDef) -> Json:
    return vars(route.handler)


def _operation(route: web.RouteDef, adapter: Adapter, structs: dict[type, Json]) -> Json:
    example, body = adapter.error_body(Failure(400, "What is wrong.")), _marks(route)["body"]
    error = {"application/json": {"schema": {"type": "object", "required": list(example)}, "example": example}}
    return ({"requestBody": _body(structs[kind] for kind in body)} if body else {}) | {
        "summary": _marks(route)["summary"],
        "tags": [re.sub("Adapter$|Rest$", "", type(adapter).__name__)],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": {
            "2XX": {"description": "The reply, or a stream of its parts, as the protocol defines them"},
            "4XX": {"description": "The request is refused", "content": error},
            "5XX": {"description": "The model has failed, or isn't ready"},
        },
    }


def _body(structs: Iterable[Json]) -> Json:
    schema: Json = {"type": "object", "properties": {}, "required": []}
    for struct in structs:
        # A default in a struct may be overridden by the model's own.
        fields = {
            name: {k: v for k, v in field.items() if k != "default"} for name, field in struct["properties"].items()
        }
        schema["properties"] |= fields
        schema["required"] = sorted({*schema["required"], *struct.get("required", ())})
    return {"required": bool(schema["required"]), "content": {"application/json": {"schema": schema}}}
