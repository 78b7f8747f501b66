"""A running `vllm serve`, asked through its OpenAI routes. This side needs neither an NPU nor vLLM."""

import os
import re
from typing import Any

import requests

from longcat_ascend.accuracy.scores import TOP, Answer, Scores
from longcat_ascend.errors import UserError
from longcat_ascend.host.local_server import session

_SECONDS = (10, 900)  # to connect, and to answer


class ServerClient:
    def __init__(self, url: str, longest: int) -> None:
        """Fails at once if the server is not there, or cannot take `longest` tokens."""
        if not re.match(r"https?://[^/@\s]+(/|$)", url):
            raise UserError("--url must look like http://HOST:PORT. Give the key in VLLM_API_KEY.")
        key = os.environ.get("VLLM_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):  # else requests would print it in its error
            raise UserError("VLLM_API_KEY holds a character that a header cannot carry. Correct it.")
        self.url, self._session = url.rstrip("/").removesuffix("/v1"), session(key)
        response = self._ask("/v1/models")
        try:
            model = response.json()["data"][0]
            self.model, limit = model["id"], model.get("max_model_len") or longest
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self.url}/v1/models names no model. Give the address of `vllm serve`.") from error
        if limit < longest:
            raise UserError(f"The check needs {longest:,} tokens of context. Raise the server's {limit:,}.")

    def complete(self, prompts: list[list[int]], count: int, score_prompts: bool) -> list[Answer]:
        request = {
            "model": self.model,
            "prompt": prompts,
            "max_tokens": count,
            "temperature": 0,
            "repetition_penalty": 1,  # a checkpoint's own default would change the greedy choice
            "ignore_eos": True,
            "logprobs": TOP,
            "prompt_logprobs": TOP if score_prompts else None,
            "return_tokens_as_token_ids": True,
        }
        response = self._ask("/v1/completions", request)
        try:
            choices = sorted(response.json()["choices"], key=lambda choice: choice["index"])
            return [_answer(prompt, choice, score_prompts) for prompt, choice in zip(prompts, choices, strict=True)]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.url} did not answer as vLLM does ({error!r}). Check the address.") from error

    def counters(self) -> dict[str, float]:
        """Steps with drafts, and the draft tokens accepted, so far. Zeros without MTP, or where /metrics is closed."""
        metrics = self._optional("/metrics")
        return {
            key: sum(map(float, re.findall(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)$", metrics, re.MULTILINE)))
            for key, name in (("drafts", "drafts"), ("accepted", "accepted_tokens"))
        }

    def describe(self) -> dict[str, Any]:
        """A server does not say what it runs on."""
        version = re.search(r'"version": ?"([^"]+)"', self._optional("/version"))
        return {"device": f"{self.model} at {self.url}", "emulated": None, "server_vllm": version and version[1]}

    def _optional(self, route: str) -> str:
        try:
            return self._ask(route).text
        except UserError:
            return ""

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> requests.Response:
        address, method = self.url + route, "POST" if body else "GET"
        try:
            response = self._session.request(method, address, json=body, timeout=_SECONDS, allow_redirects=False)
        except requests.RequestException as error:
            raise UserError(f"Cannot reach {address} ({error}). Check --url, and that the server is up.") from error
        if response.status_code in (401, 403):
            raise UserError(f"{address} refused the key. Set VLLM_API_KEY to the server's key.")
        if response.status_code != 200:
            raise UserError(
                f"{address} answered {response.status_code}: {response.text[:300]!r}. See the server's log."
            )
        return response


def _answer(prompt: list[int], choice: dict[str, Any], score_prompt: bool) -> Answer:
    def token(name: str) -> int:
        return int(name.removeprefix("token_id:"))

    new_tokens = [token(name) for name in choice["logprobs"]["tokens"]]
    generated = [{token(name): value for name, value in row.items()} for row in choice["logprobs"]["top_logprobs"]]
    rows = choice["prompt_logprobs"][1:] if score_prompt else []
    prefilled = [{int(name): entry["logprob"] for name, entry in row.items()} for row in rows]
    scored = prompt[1:] if score_prompt else []
    return Answer(prompt, new_tokens, Scores.reported(prefilled, scored), Scores.reported(generated, new_tokens))
