"""How model providers differ, as one table, and how a `provider/model` name picks its row."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal
from urllib.parse import urlsplit

from perdure.core.errors import DefinitionError

Api = Literal["chat", "responses", "messages"]
Effort = Literal["reasoning_effort", "reasoning", "thinking_switch", "thinking_budget", "thinking_adaptive"]


@dataclass(frozen=True)
class Dialect:
    """What one server accepts in a request. The defaults suit an unknown compatible server."""

    api: Api = "chat"
    cap: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The name under which Chat Completions honours an output cap."""
    stream_options: bool = True
    """Whether to ask for usage in `stream_options`. False where usage comes anyway and that is refused."""
    schema: Literal["always", "without_tools", "never"] = "without_tools"
    """When to send the output schema. With some servers, enforcing it would prevent tool calls."""
    effort: Effort = "reasoning_effort"
    """Which request field carries the reasoning effort.

    Anthropic ignores the usual field and has two of its own, and DeepSeek has a switch for `none`.
    """
    no_thinking: Literal["disabled", "between_tools", ""] = "disabled"
    """The type of `thinking` that turns Claude's off. Empty for a model that always thinks."""
    default_cap: int = 32_000
    """On the Messages API, which requires an output cap: the one to send if the agent sets none."""
    caches: bool = False
    """The server caches a prompt only up to the places that the request marks."""
    order: Literal["free", "alternating", "strict"] = "free"
    """`alternating`: system text only at the start, then user and assistant in turn.
    `strict`: also, only the assistant may follow a tool result."""
    prefills: bool = True
    """The server treats a final assistant message as a prefill, or refuses it, instead of answering."""
    call_id: str = r".+"
    """The pattern of the call ids it accepts."""
    keeps: tuple[str, ...] = ()
    """Fields of an assistant message that must go back with it. `thinking` is a part of its content."""
    needs_reasoning: bool = False
    """Every assistant message needs `reasoning_content`, even one that another model wrote."""
    needs_signature: bool = False
    """The first call of every message needs a thought signature."""
    calls_need_tools: bool = False
    """The server refuses a transcript with tool calls if the request offers no tools."""
    documents: Literal["file", "file_or_url", "document_url", "image_url", "none"] = "file"
    """The content part that carries a file which is neither text, an image nor audio."""
    encrypted_reasoning: bool = True
    """On the Responses and Messages APIs: sealed or signed reasoning is sent back."""

    def _fingerprinted(self) -> list[object]:
        """What an `Endpoint`'s fingerprint takes in. Runs in flight hold that, so it must never change."""
        fields = vars(over_chat(self) if self.api == "messages" else self)
        return [
            value for name, value in fields.items() if name not in ("no_thinking", "default_cap", "caches")
        ]


@dataclass(frozen=True)
class Profile:
    """One provider: its base URL, how it authenticates and what its API accepts."""

    name: str
    base_url: str
    """Empty where every customer has an address of their own."""
    key_variables: tuple[str, ...]
    dialect: Dialect
    aliases: tuple[str, ...] = ()
    other_url_variables: tuple[str, ...] = ()
    root_path: str = ""
    """Added to an address that was given without a path."""
    key_header: str = "Authorization"
    needs_key: bool = True
    prices: str = ""
    """The provider's id in genai-prices."""

    @property
    def url_variables(self) -> tuple[str, ...]:
        """The environment variables that override `base_url`, in order of precedence."""
        return (f"{self.name.upper()}_BASE_URL", *self.other_url_variables)


_REASONING = ("reasoning_content", "reasoning")
_OPENAI = Dialect(cap="max_completion_tokens", schema="always", prefills=False, call_id=r"[\w-]{1,40}")
_COMPATIBLE = Dialect(keeps=("reasoning_content", "reasoning_details", "extra_content"))
_SELF_HOSTED = Dialect(order="alternating", keeps=_REASONING)

# fmt: off
_ROWS = (
    Profile("openai", "https://api.openai.com/v1", ("OPENAI_API_KEY",),
            replace(_OPENAI, api="responses"), prices="openai"),
    Profile("azure", "", ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"), _OPENAI,
            aliases=("azure_openai",), other_url_variables=("AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT"),
            root_path="/openai/v1", key_header="api-key", prices="azure"),
    Profile("anthropic", "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",),
            Dialect(api="messages", order="alternating", call_id=r"[\w-]+", calls_need_tools=True,
                    effort="thinking_budget", caches=True),
            aliases=("claude",), root_path="/v1", prices="anthropic"),
    Profile("gemini", "https://generativelanguage.googleapis.com/v1beta/openai",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            Dialect(order="alternating", keeps=("extra_content",), needs_signature=True,
                    documents="image_url"),
            aliases=("google_gemini", "google"), root_path="/v1beta/openai", prices="google"),
    Profile("mistral", "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",),
            Dialect(stream_options=False, order="strict", call_id=r"[A-Za-z0-9]{9}",
                    keeps=("thinking",), documents="document_url"),
            aliases=("mistralai",), root_path="/v1", prices="mistral"),
    Profile("groq", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",),
            Dialect(cap="max_completion_tokens", schema="never"), root_path="/openai/v1", prices="groq"),
    Profile("deepseek", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",),
            Dialect(schema="never", order="alternating", keeps=("reasoning_content",), needs_reasoning=True,
                    effort="thinking_switch"),
            prices="deepseek"),
    Profile("xai", "https://api.x.ai/v1", ("XAI_API_KEY",),
            Dialect(api="responses"), aliases=("grok", "x_ai"), root_path="/v1", prices="x-ai"),
    Profile("openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",),
            Dialect(effort="reasoning", keeps=("reasoning_details",), calls_need_tools=True,
                    documents="file_or_url"),
            root_path="/api/v1", prices="openrouter"),
    Profile("cohere", "https://api.cohere.ai/compatibility/v1", ("COHERE_API_KEY", "CO_API_KEY"),
            Dialect(), root_path="/compatibility/v1", prices="cohere"),
    Profile("perplexity", "https://api.perplexity.ai/v1", ("PERPLEXITY_API_KEY",),
            Dialect(api="responses", stream_options=False, order="alternating", encrypted_reasoning=False),
            root_path="/v1"),
    Profile("huggingface", "https://router.huggingface.co/v1", ("HF_TOKEN", "HUGGINGFACE_API_KEY"),
            Dialect(), aliases=("hugging_face",), root_path="/v1"),
    Profile("bedrock", "", ("AWS_BEARER_TOKEN_BEDROCK",), Dialect(cap="max_completion_tokens"),
            aliases=("aws_bedrock",), root_path="/openai/v1", prices="aws"),
    Profile("ollama", "http://127.0.0.1:11434/v1", ("OLLAMA_API_KEY",),
            Dialect(keeps=("reasoning",), documents="none"), root_path="/v1", needs_key=False),
    Profile("vllm", "http://127.0.0.1:8000/v1", ("VLLM_API_KEY",), _SELF_HOSTED,
            root_path="/v1", needs_key=False),
    Profile("llamacpp", "http://127.0.0.1:8080/v1", ("LLAMACPP_API_KEY", "LLAMA_API_KEY"), _SELF_HOSTED,
            aliases=("llama_cpp",), root_path="/v1", needs_key=False),
)
# fmt: on

PROFILES = {row.name: row for row in _ROWS}
_SPELLINGS = {spelling: row for row in _ROWS for spelling in (row.name, *row.aliases)}
_HOSTS = {urlsplit(row.base_url).hostname: row for row in _ROWS if row.base_url.startswith("https:")}
_OPENAI_MODEL = re.compile(r"(ft:)?(gpt-\d|o\d|chatgpt|codex)")
_WITHOUT_REASONING = re.compile(r"(ft:)?(gpt-[34]|chatgpt)")
_CLAUDE = re.compile(r"claude-(?:[a-z]+-)?(?:(\d+)(?:[-.](\d)(?!\d))?)?", re.IGNORECASE)
_LONGEST_NAME = 500


def parse_model(name: str) -> tuple[Profile, str]:
    """Split `provider/model` at its first slash, or raise `DefinitionError`."""
    provider, _, model = (part.strip() for part in name.partition("/"))
    if not provider or not model or not model.isprintable() or len(name) > _LONGEST_NAME:
        raise DefinitionError(
            f"The model {name[:80]!r} is not of the form 'provider/model', such as 'openai/gpt-4o'."
        )
    spelling = re.sub(r"[-. ]", "_", provider.lower())
    if spelling not in _SPELLINGS:
        guess = "".join(f" Did you mean {near!r}?" for near in get_close_matches(spelling, _SPELLINGS, 1))
        raise DefinitionError(
            f"The model {name!r} names the unknown provider {provider!r}.{guess} The providers are "
            f"{', '.join(PROFILES)}. For any other compatible server, set OPENAI_BASE_URL and "
            "put 'openai/' before the model's name."
        )
    return _SPELLINGS[spelling], model


def hosted_at(url: str) -> Profile | None:
    """The provider whose official API is at this URL's host, if any."""
    return _HOSTS.get(urlsplit(url).hostname)


def dialect_for(profile: Profile, model: str, base_url: str | None) -> Dialect:
    """The dialect to use for a model. `base_url` is set if it overrides the provider's default."""
    dialect, host = profile.dialect, hosted_at(base_url) if base_url else profile
    if profile.name == "openai" and base_url:
        if host:
            dialect = over_chat(host.dialect)
        elif _OPENAI_MODEL.match(model):
            # Probably a proxy for OpenAI, but any server can go by these names.
            dialect = replace(_COMPATIBLE, cap=_OPENAI.cap, call_id=_OPENAI.call_id, prefills=False)
        else:
            dialect = _COMPATIBLE
    elif host is not profile and dialect.api == "responses":
        dialect = over_chat(dialect)
    if claude := _CLAUDE.search(model):
        if dialect.effort == "thinking_budget":
            dialect = _for_claude(dialect, (int(claude[1] or 5), int(claude[2] or 0)))
        elif PROFILES["openrouter"] in (profile, host):
            dialect = replace(dialect, caches=True)
    return replace(dialect, encrypted_reasoning=False) if _WITHOUT_REASONING.match(model) else dialect


def over_chat(dialect: Dialect) -> Dialect:
    """The same server's dialect of Chat Completions, which is the one API that every proxy has."""
    if dialect.api == "messages":
        dialect = replace(dialect, schema="never", documents="none", caches=False)
    return replace(dialect, api="chat")


def _for_claude(dialect: Dialect, version: tuple[int, int]) -> Dialect:
    """What a generation of Claude accepts. Where one model differs, its refusal says so."""
    if version < (4, 5):
        cap = 4_096 if version < (3, 5) else 8_192 if version < (3, 7) else dialect.default_cap
        return replace(dialect, schema="never", default_cap=cap)
    return replace(
        dialect,
        schema="always" if dialect.api == "messages" else "never",
        effort="thinking_budget" if version == (4, 5) else "thinking_adaptive",
        default_cap=64_000,
    )
