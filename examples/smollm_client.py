"""Streams one answer from examples.smollm: `python -m examples.smollm_client QUESTION [URL]`."""

import sys

from openai import OpenAI


def main(question: str = "Why is the sky blue?", url: str = "http://127.0.0.1:8000") -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    messages = [{"role": "user", "content": question}]
    for chunk in client.chat.completions.create(model="smollm", messages=messages, stream=True):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
