"""What a request to one provider can cost, and what its reply did cost."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._amounts import ZERO, Charge, Rates, Spend, spend_of, to_units
from .._attachments import is_attachment
from .._request import ModelRequest
from .._usage import usage_by_model
from .._util.callbacks import call_inline
from .._util.checks import check_int
from ..backends import rules
from ..errors import UnknownCostError
from ..pricing import bounds, openrouter
from ..pricing.bounds import CACHE_MARKS
from ..pricing.rates import Demand, Pricing
from ..pricing.reported import LEAST_TOKENS
from ..pricing.unbounded import FETCHED_FILE, Unbounded, extra_for, unbounded_in
from ..types import Budget, LLMResponse
from .provider_info import ProviderInfo

_DEAREST_TIER = 6  # Times the list price. No tier whose price is known costs more.


async def demand_of(
    request: ModelRequest,
    info: ProviderInfo,
    budgets: Iterable[Budget],
    more: Iterable[Unbounded] = (),
) -> Demand:
    """Raises `ValueError` if one of `budgets` limits something with no bound, such as `more`."""
    profile, files = info.profile, _files_in(request.messages)
    unbounded = [*unbounded_in(request, info.extra_body, info.name, profile), *more]
    if info.count_tokens is None:
        sizes = [await _file_bound(part, info) for part in files]
        unbounded += [FETCHED_FILE] * sizes.count(None)
        bound = _input_bound(request, info, [each or 0 for each in sizes], not unbounded)
    else:
        bound = await call_inline(info.count_tokens, request.messages, request.tools)
        check_int("What count_tokens returns", bound, 0)
        bound += bounds.schema_bound(request.response_format)
    options = _options(request, info)
    demand = Demand(
        bound,
        output=bounds.size_of(options.get("prediction") or ""),  # What is rejected of it is billed.
        hears=any("audio" in part["type"] for part in files),
        speaks="audio" in (options.get("modalities") or ()),
    )
    if unbounded:
        extra = extra_for(unbounded, profile.extra_cost, budgets)
        runs = 1 + sum(each.reruns for each in unbounded)  # Each run reads the prompt again.
        bound = bound * runs + (extra.input_tokens or 0)
        demand = demand._replace(
            input=bound,
            output=demand.output + (extra.output_tokens or 0),
            fees=to_units(extra.usd) if extra.usd else 0,
            runs=runs,
        )
    if profile.min_cache_tokens is None:
        return demand
    marks = own_cache_marks(request, info)
    is_asked = bool(marks or request.cache_after or (request.settings and request.settings.cache))
    writes = bound >= profile.min_cache_tokens and (
        is_asked or rules.UNMARKED_CACHE not in profile._rules
    )
    return demand._replace(writes_cache=writes, writes_long_cache=writes and _has_long_ttl(marks))


async def _file_bound(part: Mapping[str, Any], info: ProviderInfo) -> int | None:
    from ..pricing.attachment_bounds import attachment_bound

    return await attachment_bound(part, info.profile)


def _input_bound(
    request: ModelRequest, info: ProviderInfo, file_sizes: list[int], is_all_sent: bool
) -> int:
    """`is_all_sent` says that the vendor adds no input, so that its earlier counts still hold."""
    reported, messages = info.state.reported, request.messages
    bound = bounds.input_bound(messages, request.to_keywords()) + sum(file_sizes)
    bound += bounds.fields_bound(info.extra_body) if info.extra_body else 0
    bound += reported.reasoning_correction(messages)
    if bound < bounds.HIDDEN_PROMPT or not is_all_sent:
        return bound
    count, tokens = reported.counted(request, info.prompt_facts)
    if not count:
        return bound
    new, new_files = messages[count:], file_sizes[len(_files_in(messages[:count])) :]
    tokens += bounds.added_bound(new, bool(request.tools or request.response_format))
    return min(bound, tokens + sum(new_files) + reported.reasoning_correction(new))


def note_counts(request: ModelRequest, info: ProviderInfo, reply: LLMResponse) -> None:
    """Remember what a reply says of its prompt's size, for the requests that extend it."""
    may_help = reply._counts.input >= LEAST_TOKENS or reply.echo or reply.tool_calls
    if may_help and info.count_tokens is None:
        info.state.reported.note(request, info.prompt_facts, reply)


def _parts_in(messages: Sequence[Mapping[str, Any]]) -> list[Any]:
    contents = [each.get("content") for each in messages]
    return [part for each in contents if isinstance(each, list | tuple) for part in each]


def _files_in(messages: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [part for part in _parts_in(messages) if is_attachment(part)]


def own_cache_marks(request: ModelRequest, info: ProviderInfo) -> list[Mapping[str, Any]]:
    """Those that the caller has put on the request."""
    holders = [_options(request, info), *(request.tools or ()), *request.messages]
    holders += _parts_in(request.messages)
    mappings = [each for each in holders if isinstance(each, Mapping)]
    return [mark for each in mappings for mark in map(each.get, CACHE_MARKS) if mark]


def _has_long_ttl(marks: Iterable[Mapping[str, Any]]) -> bool:
    return any(mark.get("ttl") in ("1h", "12h") for mark in marks)


def _with_write_rates(rates: Rates, request: ModelRequest, info: ProviderInfo) -> Rates:
    """A `Price` must also cover the cache writes that it has no rate for."""
    if info.price is None:
        return rates
    marks = own_cache_marks(request, info)
    is_missing = info.price.cache_write is None and (marks or _may_write(request, info))
    write = rates.input * 5 // 4 if is_missing else rates.cache_write
    long_write = max(write, 2 * rates.input) if _has_long_ttl(marks) else write
    return rates._replace(cache_write=write, cache_write_1h=long_write)


def _may_write(request: ModelRequest, info: ProviderInfo) -> bool:
    """Whether the library asks for a write, or leaves it to a vendor that bills for one."""
    if request.cache_after is not None:
        return bool(request.cache_after)
    found = info.cache_rules()
    return bool(found and found.takes_marks and found.is_on_by_default)


def possible_rates(
    request: ModelRequest, info: ProviderInfo, tokens: int
) -> Iterable[Rates] | None:
    """`None` if the provider has no price, or none for a tier that may serve this request."""
    pricing, options = info.state.pricing, _options(request, info)
    if pricing is None or pricing.unlisted(options):
        return None
    return _possible_rates(request, info, pricing, tokens)


def refuse_unpriced(request: ModelRequest, info: ProviderInfo, budgets: Iterable[Budget]) -> None:
    """Raises `ValueError` if a tier with no price may serve it, and a budget is in dollars."""
    if info.state.pricing is None or all(each.usd is None for each in budgets):
        return
    options = _options(request, info)
    if (tier := info.state.pricing.unlisted(options)) is None:
        return
    name, value = tier
    standard = "standard" if name == "speed" else info.profile._standard_tier or "default"
    ask = f'Ask for the standard tier with extra_body={{"{name}": "{standard}"}}, or give'
    raise UnknownCostError(
        f'No price is known for {info.name} with {name}="{value}", so a dollar budget cannot hold, '
        f"and this request was not sent. {'Give' if options.get(name) == standard else ask} the "
        "provider a price with that tier's rates."
    )


def _possible_rates(
    request: ModelRequest, info: ProviderInfo, pricing: Pricing, tokens: int
) -> list[Rates]:
    options = _options(request, info)
    if info.profile._vendor != "openrouter" or (info.price and not info.takes_max_price):
        return [_with_write_rates(r, request, info) for r in pricing.possible(tokens, options)]
    listed = Rates._make(map(max, zip(*pricing.possible(sys.maxsize, options), strict=True)))
    return [openrouter.highest_rates(listed, options)]


def within_price(
    request: ModelRequest, info: ProviderInfo, budgets: Iterable[Budget]
) -> ModelRequest:
    """The request, with the rates that were reserved as its limit, if the vendor takes one."""
    pricing = info.state.pricing
    if not (info.takes_max_price and pricing) or all(each.usd is None for each in budgets):
        return request
    [rates] = _possible_rates(request, info, pricing, 0)
    routing = openrouter.with_max_price(rates, _options(request, info))
    return request._replace(fields={**request.fields, "provider": routing})


def charge_for(request: ModelRequest, info: ProviderInfo, response: LLMResponse) -> Charge | None:
    """`None` if the reply does not say. What it may have cost besides stays as unconfirmed."""
    counts, usage, pricing = response._counts, response.usage, info.state.pricing
    if not counts.is_complete:
        return None
    is_reported = info.profile._vendor == "openrouter"
    if is_reported and (units := openrouter.reported_units(usage)) is not None:
        if pricing:
            pricing.served(counts.input, _options(request, info), usage)  # It notes the tier.
        return Charge(spend_of(counts, None)._replace(units=units, unpriced=0))
    if pricing is None:
        return Charge(spend_of(counts, None))
    options, spend, is_priced = _options(request, info), ZERO, True
    for model, part in usage_by_model(usage) if usage.get("iterations") else [(None, counts)]:
        own = pricing if model in (None, info.name) else info.listed_pricing(str(model))
        rates = (own or pricing).served(part.input, options, usage)
        if part.cache_write and own is pricing:
            rates = _with_write_rates(rates, request, info)
        spend, is_priced = spend.plus(spend_of(part, rates)), is_priced and own is not None
    spend, unseen = spend._replace(calls=1), 0
    if pricing.unlisted(options, usage):
        if pricing.unlisted(options, {}):  # It was asked for, so no dollar budget applies.
            return Charge(spend_of(counts, None))
        unseen = spend.units * (_DEAREST_TIER - 1)
    if (extra := info.profile.extra_cost) and extra.usd:
        work = unbounded_in(request, info.extra_body, info.name, info.profile)
        # On Chat Completions, only some servers count searches.
        may_count = is_priced and (counts.searches or "prompt_tokens" not in usage)
        if any(each.has_fees and not (each.is_counted and may_count) for each in work):
            unseen += max(to_units(extra.usd) - rates.search * counts.searches, 0)
    elif not is_priced:
        return Charge(spend_of(counts, None))
    return Charge(spend, Spend(units=unseen)) if unseen else Charge(spend)


def _options(request: ModelRequest, info: ProviderInfo) -> Mapping[str, Any]:
    return {**info.extra_body, **request.fields} if info.extra_body else request.fields
