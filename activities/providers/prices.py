"""Price a call from the data that ships with genai-prices. Nothing is fetched."""

from functools import lru_cache

from genai_prices import Usage as Tokens
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, Provider

from perdure.core.usage import Usage


def load() -> None:
    """Load the price data, which is too slow for the event loop."""
    get_snapshot()


def cost(provider: str, models: tuple[str, ...], usage: Usage, for_an_hour: int = 0) -> float | None:
    """US dollars at the price of the first of `models` that has one, else None.

    `for_an_hour` is the part of the cache writes that is kept for an hour.
    """
    found = next(filter(None, (_find(provider, model) for model in models if model)), None)
    if found is None:
        return None
    tokens = Tokens(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=min(for_an_hour, usage.cache_write_tokens),
    )
    provider_info, model_info = found
    # The data lists some models with no prices at all, which is not to say that they are free.
    return float(model_info.calc_price(tokens, provider_info).total_price) or None


@lru_cache(maxsize=1024)
def _find(provider: str, model: str) -> tuple[Provider, ModelInfo] | None:
    try:
        return get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        return None
