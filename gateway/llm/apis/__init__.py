"""The model APIs: their paths, and which of them are translated to chat completions."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from gateway.base.errors import ErrorFormat
from gateway.base.request import HTTP, Request
from gateway.llm.apis import messages, responses
from gateway.llm.apis.chat import Json, Translator
from gateway.llm.body import Steps
from gateway.llm.errors import OPENAI

MODELS_PATH = "/v1/models"


@dataclass(frozen=True, slots=True)
class Translation:
    to_chat: Callable[[Json], Steps[tuple[Json, Json]]]  # also gives the translator's options
    translator: Callable[[str, int, Json], Translator]


@dataclass(frozen=True, slots=True)
class Api:
    path: str
    method: str = "chat"  # of the model's server
    operation: str = "chat"  # in OpenTelemetry's conventions
    translation: Translation | None = None
    ingress_only: bool = False  # the application's ingress speaks this API itself

    @property
    def generates(self) -> bool:
        return self.method != "embeddings" and self.path != COUNT_TOKENS.path


_MESSAGES = Translation(messages.to_chat, messages.MessagesTranslator)
_RESPONSES = Translation(responses.to_chat, responses.ResponsesTranslator)

CHAT = Api("/v1/chat/completions")
COUNT_TOKENS = Api("/v1/messages/count_tokens", translation=_MESSAGES)
APIS = {
    api.path: api
    for api in (
        CHAT,
        COUNT_TOKENS,
        Api("/v1/completions", "completions", "text_completion"),
        Api("/v1/embeddings", "embeddings", "embeddings"),
        Api("/v1/responses", translation=_RESPONSES),
        Api("/v1/messages", translation=_MESSAGES),
    )
}
_END_OF_PATH = re.compile(r"[;?#\x00-\x20]")


def api_path(request: Request) -> str | None:
    """What follows the application's prefix, if that is under /v1.

    Servers forgive many spellings of a path: Starlette a final newline, others a doubled slash.
    All of them count as the same path, so that none escapes its limits.
    """
    path = request.path[len(request.prefix) :]
    if request.protocol != HTTP:
        return None
    if path in APIS:
        return path
    plain = _END_OF_PATH.split(path, 1)[0].replace("\\", "/").lower()
    plain = posixpath.normpath("/" + plain.lstrip("/"))
    if plain in APIS or plain == MODELS_PATH:
        return plain
    if path.startswith("/v1/"):
        return path
    return plain if (plain + "/").startswith("/v1/") else None


def is_listing(path: str | None) -> bool:
    return path is not None and (path + "/").startswith(MODELS_PATH + "/")


def template_of(path: str) -> str | None:
    """The route's name in metrics; None if the gateway does not serve it."""
    if path in APIS or path == MODELS_PATH:
        return path
    return MODELS_PATH + "/{model:path}" if is_listing(path) else None


def speaks_anthropic(request: Request, path: str) -> bool:
    if path in APIS:
        return APIS[path].translation is _MESSAGES
    return path.startswith("/v1/messages") or request.header(b"anthropic-version") is not None


def error_format(request: Request, path: str) -> ErrorFormat:
    return messages.ANTHROPIC if speaks_anthropic(request, path) else OPENAI
