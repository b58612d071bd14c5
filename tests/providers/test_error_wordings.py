"""Whether an error calls for a shorter prompt, a wait or neither is told from its wording.

The wordings follow those that users of each server have reported, cut to the part that tells them apart.
"""

import json
import random
from pathlib import Path

import pytest

from perdure.activities.providers.errors import from_error, from_response

FULL = {
    "Alibaba": "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 1200]",
    "Anthropic": "prompt is too long: 9100 tokens > 9000 maximum",
    "Anthropic, with a cap": "input length and `max_tokens` exceed context limit: 8000 + 2000 > 9000",
    "Bedrock": "Input is too long for requested model.",
    "Bedrock, Titan": "Too many input tokens. Max input tokens: 9000, request input token count: 9100",
    "Bedrock, bytes": "too many total text bytes: 9100 > 9000",
    "Cerebras": "Please reduce the length of the messages or completion. Current length is 9100",
    "Cloudflare": "input and maximum output tokens (9100) exceeded this model context window limit (9000)",
    "Cohere": "too many tokens: total number of tokens in the prompt cannot exceed 9000",
    "Copilot": "prompt token count of 9100 exceeds the limit of 9000",
    "Gemini": "The input token count (9100) exceeds the maximum number of tokens allowed (9000).",
    "Gemini, bytes": "Request payload size exceeds the limit: 9000 bytes.",
    "Vertex": "Unable to submit request because it has 9100 input tokens and the model supports up to 9000",
    "Vertex, count": "the input token count is 9100 but model only supports up to 9000.",
    "Kimi": "Your request exceeded model token limit: 9000 (requested: 9100)",
    "Kimi, bytes": "total message size 9100 exceeds limit 9000",
    "LiteLLM": "litellm.ContextWindowExceededError: BedrockError",
    "llama.cpp": "request (9100 tokens) exceeds the available context size (9000 tokens)",
    "LM Studio": "Cannot truncate prompt with n_keep (9100) >= n_ctx (9000)",
    "MiniMax": "invalid params, context window exceeds limit",
    "Mistral": "Prompt contains 9100 tokens, too large for model with 9000 maximum context length",
    "Ollama": "prompt too long; exceeded max context length by 100 tokens",
    "OpenAI": "maximum context length is 9000 tokens. You requested 9100 (8100 in the messages, 1000 "
    "in the completion)",
    "OpenAI, Responses": "Your input exceeds the context window of this model.",
    "OpenAI, configured": "Input tokens exceed the configured limit of 9000 tokens.",
    "OpenAI, count": "Invalid 'messages': array too long. Expected an array with maximum length 2048.",
    "OpenAI, one result": "Invalid 'input[4].output': string too long.",
    "Poolside": "Input length 9100 exceeds the maximum allowed input length of 9000 tokens.",
    "SGLang": "Input length (9100 tokens) exceeds the maximum allowed length (9000 tokens).",
    "TGI": "`inputs` tokens + `max_new_tokens` must be <= 9000. Given: 8900 `inputs` tokens and 200 "
    "`max_new_tokens`",
    "TGI, input": "Input validation error: `inputs` must have less than 9000 tokens. Given: 9100",
    "vLLM": "The decoder prompt (length 9100) is longer than the maximum model length of 9000.",
    "vLLM, with a cap": "'max_tokens' is too large: 2000. The maximum context length is 9,000 tokens "
    "and your request has 8000 input tokens",
    "vLLM, no room": "max_tokens must be at least 1, got -100.",
    "Volcengine": "Total tokens of image and text exceed max message tokens.",
    "watsonx": "the number of input tokens 9100 cannot exceed the total tokens limit 9000",
    "xAI": "This model's maximum prompt length is 9000 but the request contains 9100 tokens.",
    "Z.ai": "Prompt exceeds max length",
    "Z.ai, count": "tokens in request more than max tokens allowed",
    "Z.ai, in Chinese": "Prompt 超长",
    "a gateway": "Tried one more upstream; " * 300 + "prompt is too long",
}
THROTTLED = {
    "Alibaba": "Allocated quota exceeded, please increase your quota limit.",
    "Anthropic": "This request would exceed 9,000 input tokens per minute. Reduce the prompt length.",
    "Azure": "Requests have exceeded token rate limit of your current pricing tier.",
    "Bedrock": "Too many tokens, please wait before trying again.",
    "Bedrock, daily": "Too many tokens per day, please wait before trying again.",
    "Cerebras": "Tokens per minute limit exceeded - too many tokens processed.",
    "Groq": "Request too large on tokens per minute (TPM): Limit 9000, Used 8000, Requested 2000",
    "Kimi": "Your request exceeded model token limit: 9000 tokens per minute",
    "SiliconFlow": "Request was rejected. TPM limit reached.",
    "a gateway": "Daily token limit exceeded",
}
NEITHER = {
    "Alibaba's cap": "Range of max_tokens should be [1, 9000]",
    "Anthropic's cap": "max_tokens: 9100 > 9000, which is the maximum allowed number of output tokens",
    "Anthropic's cap, summed": "input length and `max_tokens` exceed context limit: 12 + 9100 > 9000",
    "Bedrock's cap": "The maximum tokens you requested exceeds the model limit of 9000.",
    "Cohere's cap": "too many tokens: max tokens must be less than or equal to 9000",
    "Groq's cap": "`max_tokens` must be at most `9000`, which is less than the `context_window` for "
    "this model",
    "Groq's cap by the minute": "Request too large on output tokens per minute (OTPM): Limit 900, "
    "Requested 2000",
    "OpenAI's cap": "max_tokens is too large: 9100. This model supports at most 9000 completion tokens.",
    "OpenRouter's cap": "maximum context length is 9000 tokens. You requested about 9112 (12 of text "
    "input, 9100 in the output)",
    "TGI's cap": "`inputs` tokens + `max_new_tokens` must be <= 9000. Given: 12 `inputs` tokens and "
    "9100 `max_new_tokens`",
    "vLLM's cap": "'max_tokens' is too large: 8990. The maximum context length is 9000 tokens and "
    "your request has 12 input tokens",
    "vLLM's cap, by itself": "max_tokens=9100 cannot be greater than max_model_len=9000.",
    "an image": "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum",
    "an image's size": "Input image size exceeds the limit",
    "an image's sides": "At least one of the image dimensions exceed max allowed size: 8000 pixels",
    "a call's id": "Invalid 'messages[2].tool_calls[0].id': string too long.",
    "a description": "Invalid 'tools[0].function.description': string too long.",
    "the tools": "Invalid 'tools': array too long.",
    "a tool's name": "Invalid schema for function 'set_context_length'.",
}


def kinds(wordings, status):
    """The kind of each wording, under a status or, without one, inside a stream."""
    errors = {name: {"type": "invalid_request_error", "message": text} for name, text in wordings.items()}
    return {name: from_error({"error": error}, status=status).kind for name, error in errors.items()}


@pytest.mark.parametrize("status", [400, 422, 500, None])
def test_every_way_of_saying_that_the_context_is_full(status):
    assert kinds(FULL, status) == dict.fromkeys(FULL, "context_overflow")


@pytest.mark.parametrize("status", [400, 413, 429, 503, None])
def test_throttling_is_never_taken_for_a_full_context(status):
    assert kinds(THROTTLED, status) == dict.fromkeys(THROTTLED, "rate_limit")


def test_what_a_shorter_prompt_cannot_cure_is_not_taken_for_a_full_context():
    assert kinds(NEITHER, 400) == dict.fromkeys(NEITHER, "bad_request")


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (413, {"type": "error", "error": {"type": "request_too_large"}}, "context_overflow"),
        (None, {"type": "error", "error": {"type": "rate_limit_error"}}, "rate_limit"),
        (None, {"type": "error", "error": {"type": "overloaded_error"}}, "unavailable"),
        (None, {"type": "error", "error": {"type": "api_error"}}, "unavailable"),
        (None, {"type": "error", "error": {"type": "billing_error"}}, "billing"),
        (403, {"type": "error", "error": {"type": "permission_error"}}, "authentication"),
        (400, {"message": "Output blocked by content filtering policy"}, "content_filter"),
        (400, {"Message": "Input is too long."}, "context_overflow"),
        (400, {"errors": [{"code": 5021, "message": "Over the context window."}]}, "context_overflow"),
        (400, {"code": "context_length_exceeded", "msg": THROTTLED["Bedrock"]}, "rate_limit"),
        (400, {"param": "max_output_tokens", "message": "It is over the context length."}, "bad_request"),
        (402, {"message": "Prompt tokens limit exceeded: 9100 > 9000"}, "billing"),
        (413, {"message": "Request too large (TPM): Limit 9000, Requested 9100"}, "context_overflow"),
        (500, {"error": "Post: context deadline exceeded"}, "unavailable"),
    ],
)
def test_codes_and_other_shapes_of_error(status, body, kind):
    assert from_error(body, status=status).kind == kind


def test_no_mixture_of_wordings_under_429_compacts_unless_the_request_can_never_fit():
    rng, words = random.Random(0), " ".join([*FULL.values(), *NEITHER.values()][:-20]).split()
    for _ in range(300):
        start = rng.randrange(len(words))
        assert from_error(" ".join(words[start : start + 30]), status=429).kind == "rate_limit"


def test_no_recorded_error_is_taken_for_a_full_context():
    path = Path(__file__).parents[3] / "shared" / "provider-replies" / "replies.jsonl"
    if not path.exists():
        pytest.skip("The recorded replies are not here.")
    errors = [reply for reply in map(json.loads, path.read_text().splitlines()) if reply["status"] != 200]
    found = {(e["status"], from_response(e["status"], {}, e["body"].encode()).kind) for e in errors}
    assert found == {(400, "bad_request"), (400, "model_mistake"), (404, "bad_request"), (429, "rate_limit")}


def test_dashscopes_limit_for_a_minute_is_no_empty_account():
    message = "You exceeded your current quota. See https://example.com/error-code#token-limit"
    assert from_error({"code": "insufficient_quota", "message": message}, status=429).kind == "rate_limit"
