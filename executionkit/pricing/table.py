"""The prices in the table that is bundled with `genai-prices`."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from .._amounts import Rates, per_token
from ..backends.profiles import profile_of, vendor_at
from ..observability import logger
from .rates import Pricing

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

# These select another price. A request may name them, and a reply's usage says which applied.
_VARIANT_FIELDS = ("service_tier", "speed", "inference_geo")
# These cost the list price, or less. Any other tier or speed needs a price of its own.
_ORDINARY = ("default", "standard", "standard_only", "on_demand", "flex", "batch")
_OTHER_NAME = {"priority": "fast", "fast": "priority"}  # OpenAI has two names for one tier.
# Some prices change by date or time of day, and a call may wait and run across the change.
_LOOK_AHEAD_MINUTES = 60
_REGIONAL = Decimal("1.1")  # What the vendors add for keeping a call in one region.
# Hosts that the table lacks, each with the host that it lists for them and a factor on its prices.
_OTHER_HOSTS = {
    r"api\.together\.ai": ("api.together.xyz", Decimal(1)),
    r"[a-z]{2}\.api\.openai\.com": ("api.openai.com", _REGIONAL),
    r"[a-z0-9-]+-aiplatform\.googleapis\.com|aiplatform\.[a-z]+\.rep\.googleapis\.com": (
        "aiplatform.googleapis.com",
        _REGIONAL,
    ),
    r"bedrock-mantle\.([a-z0-9-]+)\.api\.aws": (r"bedrock-runtime.\1.amazonaws.com", Decimal(1)),
}

Tiers = tuple[tuple[int, Rates], ...]  # Each applies to prompts longer than its number.
Variant = frozenset[tuple[str, str]]


class TablePricing(Pricing):
    """A model's entry in the table.

    An account may have a dearer tier or region as its default, which only a reply shows. Until
    one has come, a request that names none may cost any of them.

    Args:
        percents: For tiers that the entry may lack, their percentage of the list price.
    """

    def __init__(
        self,
        model: ModelInfo,
        factor: Decimal,
        has_regions: bool,
        is_batch: bool,
        percents: Mapping[str, int],
    ) -> None:
        self._model, self._factor, self._is_batch = model, factor, is_batch
        self.context_window = model.context_window
        self._tiers_at = functools.lru_cache(maxsize=64)(self._read)
        self._listed = {pair for each in model.price_variants or () for pair in each.when.items()}
        tiers = {value for name, value in self._listed if name == "service_tier"}
        self._percents = {tier: each for tier, each in percents.items() if tier not in tiers}
        self._aliases = {_OTHER_NAME[tier]: tier for tier in tiers & _OTHER_NAME.keys()}
        self._aliases = {alias: tier for alias, tier in self._aliases.items() if alias not in tiers}
        self._listed |= {("service_tier", tier) for tier in (*percents, *self._aliases)}
        tiers |= {tier for tier, each in self._percents.items() if each > 100}
        region = {"inference_geo": "us"} if has_regions else {}
        self._may_be_default = {_variant({**region, "service_tier": t}) for t in (None, *tiers)}
        self._defaults_seen: frozenset[Variant] = frozenset()
        self._seen: frozenset[tuple[Variant, Variant]] = frozenset()  # As asked, and as served.

    def served(self, tokens: int, options: Mapping[str, Any], usage: Mapping[str, Any]) -> Rates:
        asked, served = _variant(options), _variant(usage)
        if "service_tier" not in dict(asked):
            self._defaults_seen |= {served - asked}
        self._seen |= {(asked, served)}
        tiers = self._tiers(frozenset(dict([*asked, *served]).items()), 0)
        return [rates for start, rates in tiers if tokens > start][-1]

    def possible(self, input_bound: int, options: Mapping[str, Any]) -> Iterable[Rates]:
        asked = _variant(options)
        defaults = self._defaults_seen or self._may_be_default
        variants = {frozenset(dict([*each, *asked]).items()) for each in defaults}
        # A request for a cheaper tier may be served on the standard one.
        variants |= {frozenset(p for p in each if p[0] != "service_tier") for each in variants}
        return [
            rates
            for variant in variants
            for minutes in (0, _LOOK_AHEAD_MINUTES)
            for start, rates in self._tiers(variant, minutes)
            if input_bound > start
        ]

    def unlisted(
        self, options: Mapping[str, Any], usage: Mapping[str, Any] | None = None
    ) -> tuple[str, str] | None:
        asked = _variant(options)
        if usage is None:
            cases = [dict([*each, *asked]) for each in self._defaults_seen or [frozenset()]]
            cases += [dict(served) for each, served in self._seen if each == asked]
        else:
            cases = [dict([*asked, *_variant(usage)])]
        for name, value in (pair for each in cases for pair in each.items()):
            is_known = name == "inference_geo" or value in _ORDINARY or self._is_batch
            if not (is_known or (name, value) in self._listed):
                return name, value
        return None

    def _tiers(self, variant: Variant, minutes_ahead: int) -> Tiers:
        return self._tiers_at(int(time.time() // 60) + minutes_ahead, variant)

    def _read(self, minute: int, variant: Variant) -> Tiers:
        context = {"processing": "batch"} if self._is_batch else dict(variant)  # It has no tiers.
        if (tier := context.get("service_tier", "")) in self._aliases:
            context["service_tier"] = self._aliases[tier]
        prices = self._model.get_prices(datetime.fromtimestamp(minute * 60, UTC), context)
        tiers = [each for value in vars(prices).values() for each in getattr(value, "tiers", ())]
        starts = sorted({-1, *(each.start for each in tiers)})
        factor = (
            max(self._factor, _REGIONAL) if ("inference_geo", "us") in variant else self._factor
        )
        share = Decimal(self._percents.get(tier, 100)) / 100
        return tuple((start, self._rates_above(prices, start, factor, share)) for start in starts)

    def _rates_above(
        self, prices: ModelPrice, start: int, factor: Decimal, share: Decimal
    ) -> Rates:
        """`share` is a tier's discount, which is not known to apply to a read from the cache."""
        undiscounted, factor = factor, factor * share

        def rate(name: str, default: int = 0, factor: Decimal = factor) -> int:
            value = getattr(prices, name)
            if value is None:
                return default
            if not isinstance(value, Decimal):
                value = [value.base, *(t.price for t in value.tiers if t.start <= start)][-1]
            return per_token(value * factor)

        input_, output = rate("input_mtok"), rate("output_mtok")
        write = rate("cache_write_mtok", input_)
        # The table lacks OpenAI's rate for a write that is kept for 12 hours.
        long_write = 2 * input_ if write > input_ and "gpt" in self._model.id else write
        return Rates(
            input=input_,
            output=output,
            cached=rate("cache_read_mtok", input_, undiscounted),
            cache_write=write,
            cache_write_1h=rate("cache_write_1h_mtok", long_write),
            reasoning=rate("output_reasoning_mtok", output),
            input_audio=rate("input_audio_mtok", input_),
            output_audio=rate("output_audio_mtok", output),
            # Fees are listed by the thousand, not the million.
            request=rate("requests_kcount", 0, Decimal(1000)),
            search=rate("web_searches_kcount", Rates._field_defaults["search"], Decimal(1000)),
        )


def _variant(source: Mapping[str, Any]) -> Variant:
    named = ((name, source.get(name)) for name in _VARIANT_FIELDS)
    given = ((name, str(value).lower()) for name, value in named if value)
    return frozenset((name, value) for name, value in given if value not in ("auto", "unspecified"))


def look_up(base_url: str, model: str, is_batch: bool) -> Pricing | None:
    """Find a model at the vendor that owns the URL. The first call is slow: use a thread."""
    try:
        from genai_prices.data_snapshot import get_snapshot

        owner = vendor_at(urlsplit(base_url).netloc)
        base_url, factor = _as_listed(base_url)
        vendors = get_snapshot().providers
        vendor = next((each for each in vendors if _owns(each.api_pattern, base_url)), None)
        if vendor is None or (profile := profile_of(owner or vendor.id, model))._price_percent == 0:
            return None
        factor *= Decimal(profile._price_percent or 100) / 100
        name = model.lower()
        if vendor.id == "google":
            name = name.removeprefix("google/").removeprefix("models/")
        if vendor.id == "openrouter":  # These choose a host or add a search, for the same model.
            name = re.sub(r":(nitro|floor|exacto|online)$", "", name)
        found = vendor.find_model(name, all_providers=vendors)
        is_listed = found and found.get_prices(datetime.now(UTC)).input_mtok is not None
        if found and (is_listed or model.endswith(":free")):
            has_regions, percents = vendor.id == "anthropic", dict(profile._tier_percents or ())
            return TablePricing(found, factor, has_regions, is_batch, percents)
    except Exception:
        logger.exception("The price table could not be read, so the price is unknown.")
    return None


def _as_listed(base_url: str) -> tuple[str, Decimal]:
    url = urlsplit(base_url)
    for pattern, (host, factor) in _OTHER_HOSTS.items():
        if match := re.fullmatch(pattern, url.netloc.removesuffix(":443")):
            return url._replace(netloc=match.expand(host)).geturl(), factor
    return base_url, Decimal(1)


def _owns(pattern: str, base_url: str) -> bool:
    """The table's patterns are prefixes, which would also take api.openai.com.example.net."""
    host_end = len("https://") + len(urlsplit(base_url).netloc.removesuffix(":443"))
    if not (match := re.match(pattern, base_url)):
        return False
    rest = base_url[match.end() : host_end]
    return not rest or (match.group().endswith(".") and bool(re.fullmatch(r"[a-z]+", rest)))
