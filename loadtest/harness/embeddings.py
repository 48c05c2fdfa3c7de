"""Sentence embeddings from a real model, all-MiniLM-L6-v2 in ONNX, batched behind an ingress."""

import asyncio
from typing import Any

import numpy as np
import onnxruntime
from fastapi import FastAPI
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from pydantic import BaseModel
from ray import serve
from tokenizers import Padding, Tokenizer

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_TOPICS = ("cooking", "finance", "sports", "weather")
_OPTIONS = {"max_ongoing_requests": 32, "ray_actor_options": {"num_cpus": 0}}

api = FastAPI()


class Sentence(BaseModel):
    text: str


class Embedding(BaseModel):
    topic: str
    vector: list[float]


@serve.deployment(**_OPTIONS)
class Embedder:
    def __init__(self, model_path: str, tokenizer_path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Its idle threads spin, on cores that the servers need.
        self._model = onnxruntime.InferenceSession(model_path, options)
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.padding = Padding()  # to the batch's longest text, where the file says 128 tokens
        self._tokenizer = tokenizer.compile()
        self._topics = self._embed(list(_TOPICS))

    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.002)
    async def __call__(self, texts: list[str]) -> list[tuple[str, Any]]:
        vectors = await asyncio.to_thread(self._embed, texts)
        return [(_TOPICS[(self._topics @ vector).argmax()], vector) for vector in vectors]

    def _embed(self, texts: list[str]) -> Any:
        encoded = self._tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encoded], np.int64)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self._model.run(None, inputs)[0] * mask[..., None].astype(np.float32)).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@serve.deployment(**_OPTIONS)
@serve.ingress(api)
class Ingress:
    def __init__(self, embedder: Any) -> None:
        self._embedder = embedder

    @api.post("/embed")
    async def embed(self, sentence: Sentence) -> Embedding:
        topic, vector = await self._embedder.remote(sentence.text)
        return Embedding(topic=topic, vector=vector.tolist())


def download() -> list[str]:
    """The paths of the model and its tokenizer. The first use fetches 90 MB."""
    names = ("onnx/model.onnx", "tokenizer.json")
    return [
        try_to_load_from_cache(_REPOSITORY, n) or hf_hub_download(_REPOSITORY, n) for n in names
    ]


def build(paths: list[str]) -> Any:
    return Ingress.bind(Embedder.bind(*paths))
