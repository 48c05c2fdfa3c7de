"""The paths of the model APIs, and what each one is."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from gateway.base.errors import ErrorFormat
from gateway.base.request import HTTP, Request
from gateway.llm import messages, responses
from gateway.llm.body import Steps
from gateway.llm.errors import OPENAI
from gateway.llm.translation import Json
from gateway.llm.translator import Translator

MODELS_PATH = "/v1/models"


@dataclass(frozen=True, slots=True)
class Translation:
    to_chat: Callable[[Json], Steps[tuple[Json, Json]]]  # also gives the translator's options
    translator: Callable[[str, int, Json], Translator]


@dataclass(frozen=True, slots=True)
class Endpoint:
    path: str
    method: str = "chat"  # of the model's server
    operation: str = "chat"  # in OpenTelemetry's conventions
    translation: Translation | None = None
    ingress_only: bool = False  # the application's ingress speaks this API itself


_MESSAGES = Translation(messages.to_chat, messages.MessagesTranslator)
_RESPONSES = Translation(responses.to_chat, responses.ResponsesTranslator)

CHAT = Endpoint("/v1/chat/completions")
COUNT_TOKENS = Endpoint("/v1/messages/count_tokens", translation=_MESSAGES)
ENDPOINTS = {
    endpoint.path: endpoint
    for endpoint in (
        CHAT,
        COUNT_TOKENS,
        Endpoint("/v1/completions", "completions", "text_completion"),
        Endpoint("/v1/embeddings", "embeddings", "embeddings"),
        Endpoint("/v1/responses", translation=_RESPONSES),
        Endpoint("/v1/messages", translation=_MESSAGES),
    )
}
_END_OF_PATH = re.compile(r"[;?#\x00-\x20]")


def api_path(request: Request) -> str | None:
    """What follows the application's prefix, if that is under /v1.

    Servers forgive many spellings of a path: Starlette a final newline, others a doubled slash.
    All of them count as the endpoint, so that none escapes its limits.
    """
    path = request.path[len(request.prefix) :]
    if request.protocol != HTTP:
        return None
    if path in ENDPOINTS:
        return path
    plain = _END_OF_PATH.split(path, 1)[0].replace("\\", "/").lower()
    plain = posixpath.normpath("/" + plain.lstrip("/"))
    if plain in ENDPOINTS or plain == MODELS_PATH:
        return plain
    if path.startswith("/v1/"):
        return path
    return plain if (plain + "/").startswith("/v1/") else None


def is_listing(path: str) -> bool:
    return path == MODELS_PATH or path.startswith(MODELS_PATH + "/")


def template_of(path: str) -> str | None:
    """The route's name in metrics; None if the gateway does not serve it."""
    if path in ENDPOINTS or path == MODELS_PATH:
        return path
    return MODELS_PATH + "/{model:path}" if is_listing(path) else None


def speaks_anthropic(request: Request, path: str) -> bool:
    if path in ENDPOINTS:
        return ENDPOINTS[path].translation is _MESSAGES
    return path.startswith("/v1/messages") or request.header(b"anthropic-version") is not None


def error_format(request: Request, path: str) -> ErrorFormat:
    return messages.ANTHROPIC if speaks_anthropic(request, path) else OPENAI
