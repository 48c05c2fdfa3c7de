"""The model APIs: their paths, and which of them are translated to chat completions."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from gateway.base.errors import ErrorFormat
from gateway.base.request import HTTP, Request
from gateway.llm.apis import messages, responses
from gateway.llm.apis.chat import ChatRequest, Json, Translator
from gateway.llm.body import Steps
from gateway.llm.errors import OPENAI

MODELS_PATH = "/v1/models"


@dataclass(frozen=True, slots=True)
class Translation:
    to_chat: Callable[[Json], Steps[ChatRequest]]
    translator: Callable[[str, int, Json], Translator]  # takes the request's `options`


@dataclass(frozen=True, slots=True)
class Api:
    path: str
    method: str = "chat"  # of the model's server
    operation: str = "chat"  # in OpenTelemetry's conventions
    translation: Translation | None = None
    ingress_only: bool = False  # the application's ingress speaks this API itself
    # An engine's route beside OpenAI's main ones. An ingress that has the route keeps it.
    is_extra: bool = False
    takes_form: bool = False
    # Its path is one that any application may use for something else.
    is_ambiguous: bool = False

    @property
    def generates(self) -> bool:
        return self.operation in ("chat", "text_completion") and self.path != COUNT_TOKENS.path


_MESSAGES = Translation(messages.to_chat, messages.MessagesTranslator)
_RESPONSES = Translation(responses.to_chat, responses.ResponsesTranslator)


def _extra(path: str, method: str, takes_form: bool = False, is_ambiguous: bool = False) -> Api:
    return Api(
        path, method, method, is_extra=True, takes_form=takes_form, is_ambiguous=is_ambiguous
    )


TOKENIZE = _extra("/tokenize", "tokenize")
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
        TOKENIZE,
        _extra("/detokenize", "detokenize"),
        _extra("/v1/score", "score"),
        _extra("/v1/rerank", "rerank"),
        _extra("/v1/audio/transcriptions", "transcriptions", takes_form=True),
        _extra("/v1/audio/translations", "translations", takes_form=True),
        # vLLM's own server has these too.
        _extra("/score", "score", is_ambiguous=True),
        _extra("/rerank", "rerank", is_ambiguous=True),
        _extra("/v2/rerank", "rerank", is_ambiguous=True),
        _extra("/pooling", "pooling", is_ambiguous=True),
        _extra("/classify", "classify", is_ambiguous=True),
        Api("/invocations", "invocations", is_extra=True, is_ambiguous=True),
    )
}
_END_OF_PATH = re.compile(r"[;?#\x00-\x20]")


def api_path(request: Request) -> str | None:
    """What follows the application's prefix, if that is under /v1 or one of `APIS`.

    Servers forgive many spellings of a path: Starlette a final newline, others a doubled slash.
    All of them count as the same path, so that none escapes its limits.
    """
    return usual_path(request.path[len(request.prefix) :]) if request.protocol == HTTP else None


def usual_path(path: str) -> str | None:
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
