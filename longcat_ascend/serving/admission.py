"""Refuses a request, before it is queued, for whatever would make the scheduler or a worker fail.

There, an error ends the engine and every other user's request.
"""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
from vllm import SamplingParams, envs
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from longcat_ascend.serving.kv_connectors import handoff

_PENALTY_RANGE = (1e-6, 1e6)  # beyond it, penalised float32 logits overflow


def admit(request: EngineCoreRequest, config: VllmConfig) -> None:
    if request.mm_features or request.prompt_embeds is not None:
        raise VLLMValidationError("This model takes only text. Send no images, audio or embeddings.")
    _refuse_what_the_engine_cannot_read(request, config.model_config.max_model_len)
    check_sampling(request.sampling_params, config)
    handoff.steer(request, config)


def check_sampling(sampling: SamplingParams, config: VllmConfig) -> None:
    for parameter, fault in (*_over_limits(sampling), *_out_of_range(sampling, config.model_config.get_vocab_size())):
        raise VLLMValidationError(f"{parameter} {fault}.", parameter=parameter)


def _refuse_what_the_engine_cannot_read(request: EngineCoreRequest, longest: int) -> None:
    """The engine decodes a request and validates it again, on a thread that an error would end."""
    sampling = request.sampling_params
    try:
        # The workers count these in int32, and no request outlives `longest` anyway.
        sampling.max_tokens, sampling.min_tokens = min(sampling.max_tokens, longest), min(sampling.min_tokens, longest)
        sent = msgspec.structs.replace(request, prompt_token_ids=None)  # vLLM has checked those
        MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(sent))
    except Exception as error:  # msgspec's, Python's and vLLM's own
        raise VLLMValidationError(f"The engine cannot take this request: {error}") from error


def _over_limits(sampling: SamplingParams) -> Iterator[tuple[str, str]]:
    from vllm.v1.worker.gpu.sample import logit_bias as limits

    bad_words = sampling.bad_words_token_ids or []
    counts: list[tuple[str, Any, int, str]] = [
        ("logit_bias", sampling.logit_bias, limits.MAX_NUM_LOGIT_BIAS_TOKENS, "entries"),
        ("allowed_token_ids", sampling.allowed_token_ids, limits.MAX_NUM_ALLOWED_TOKEN_IDS, "entries"),
        ("stop_token_ids", _held_back(sampling), limits.MAX_NUM_STOP_TOKEN_IDS, "entries with EOS, beside min_tokens"),
        ("bad_words", bad_words, envs.VLLM_MAX_NUM_BAD_WORDS, "entries"),
        ("bad_words", [token for word in bad_words for token in word], envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS, "tokens"),
    ]
    for parameter, values, most, unit in counts:
        if len(values or ()) > most:
            yield parameter, f"has {len(values):,} {unit}, and the most is {most:,}"


def _out_of_range(sampling: SamplingParams, vocab_size: int) -> Iterator[tuple[str, str]]:
    # The n-th of several completions takes the seed plus n.
    if sampling.seed is not None and not -(2**63) <= sampling.seed <= 2**63 - sampling.n:
        yield "seed", "must be from -2^63 to 2^63 - n"
    if not _PENALTY_RANGE[0] <= sampling.repetition_penalty <= _PENALTY_RANGE[1]:
        yield "repetition_penalty", "must be from {:g} to {:g}".format(*_PENALTY_RANGE)
    if not all(-math.inf <= bias < 1e30 for bias in (sampling.logit_bias or {}).values()):
        yield "logit_bias", "must hold numbers below 1e30"
    bad_words = sampling.bad_words_token_ids or []
    if not all(word and min(word) >= 0 and max(word) < vocab_size for word in bad_words):
        yield "bad_words", f"must be made of token ids below {vocab_size:,}"
    if not all(0 <= token < vocab_size for token in _held_back(sampling)):
        yield "stop_token_ids", f"must be below {vocab_size:,}"
    banned = _held_back(sampling) | {word[0] for word in bad_words if len(word) == 1}
    banned |= {token for token, bias in (sampling.logit_bias or {}).items() if bias == -math.inf}
    if sampling.allowed_token_ids and banned.issuperset(sampling.allowed_token_ids):
        yield "allowed_token_ids", "leaves no token that min_tokens, bad_words and logit_bias allow"


def _held_back(sampling: SamplingParams) -> set[int]:
    """The stop tokens that the sampler masks until `min_tokens` are out."""
    return sampling.all_stop_token_ids if sampling.min_tokens else set()
