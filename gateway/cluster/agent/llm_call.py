"""Calls to a model server."""

from .call import Call


class LlmCall(Call):
    pass
