"""Providers by name."""

import dataclasses
import os
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from .._profile import UNKNOWN, ModelProfile
from .._util.checks import check_type
from ..provider import StreamingProvider
from .anthropic import BASE_URL, AnthropicProvider
from .http.options import check_header_value
from .openai import Provider


class _Vendor(NamedTuple):
    url: str
    key_variables: tuple[str, ...]
    url_variable: str = ""
    root: str = "/v1"  # Added to a URL from the environment that has no path.
    needs_key: bool = True


_VENDORS = {
    "openai": _Vendor("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "anthropic": _Vendor(BASE_URL, ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL"),
    "azure": _Vendor("", ("AZURE_OPENAI_API_KEY",), "AZURE_OPENAI_ENDPOINT", "/openai/v1"),
    "gemini": _Vendor(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ),
    "groq": _Vendor("https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    "mistral": _Vendor("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",)),
    "deepseek": _Vendor("https://api.deepseek.com", ("DEEPSEEK_API_KEY",)),
    "openrouter": _Vendor("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    "together": _Vendor("https://api.together.xyz/v1", ("TOGETHER_API_KEY",)),
    "ollama": _Vendor(
        "http://localhost:11434/v1", ("OLLAMA_API_KEY",), "OLLAMA_BASE_URL", needs_key=False
    ),
    "vllm": _Vendor(
        "http://localhost:8000/v1", ("VLLM_API_KEY",), "VLLM_BASE_URL", needs_key=False
    ),
    "llamacpp": _Vendor(
        "http://localhost:8080/v1", ("LLAMA_API_KEY",), "LLAMA_BASE_URL", needs_key=False
    ),
}
_ALIASES = {"google": "gemini", "llama.cpp": "llamacpp", "llama-cpp": "llamacpp"}


def get_provider(name: str, **options: Any) -> StreamingProvider:
    """Make a provider from a name such as `"openai:gpt-6-luna"` or `"ollama:llama3.2:3b"`.

    The key comes from the vendor's usual environment variable. Nothing is sent. Servers on your
    machine read `OLLAMA_BASE_URL`, `VLLM_BASE_URL` or `LLAMA_BASE_URL` if it is set, and an
    optional key such as `OLLAMA_API_KEY`.

    Args:
        name: `"vendor:model"`. The vendors are `openai`, `anthropic`, `azure` (whose model is a
            deployment), `gemini`, `groq`, `mistral`, `deepseek`, `openrouter`, `together`,
            `ollama`, `vllm`, `llamacpp`, and `local`, for which the model may be left out.
        **options: For the provider's constructor. `api_key` and `base_url` win over the
            environment.

    Raises:
        ValueError: The vendor is unknown, or a variable that it needs is not set.
    """
    check_type("name", name, str, optional=False)
    prefix, _, model = name.strip().partition(":")
    prefix = _ALIASES.get(prefix.lower(), prefix.lower())
    if prefix == "local":
        from .local import LocalProvider

        return LocalProvider(model, **options) if model else LocalProvider(**options)
    vendor = _VENDORS.get(prefix)
    if vendor is None or not model:
        raise ValueError(
            'A provider\'s name is "vendor:model", such as "openai:gpt-6-luna". The vendors are '
            f"{', '.join(_VENDORS)} and local. For any other, use Provider(base_url, model)."
        )
    if options.get("api_key") is None:
        options["api_key"] = _key(prefix, vendor)
    if options.get("base_url") is None:
        options["base_url"] = _url(prefix, vendor)
    # The name says whose server it is, even at an address that the library does not know.
    check_type("profile", options.get("profile"), ModelProfile)
    options["profile"] = dataclasses.replace(options.get("profile") or UNKNOWN, _vendor=prefix)
    return (AnthropicProvider if prefix == "anthropic" else Provider)(model=model, **options)


def _key(name: str, vendor: _Vendor) -> str:
    for variable in vendor.key_variables:
        if key := os.environ.get(variable):
            check_header_value(variable, key)
            return key
    if vendor.needs_key:
        variables = " or ".join(vendor.key_variables)
        raise ValueError(f"{name} needs a key. Set {variables}, or pass api_key=.")
    return ""


def url_of(name: str) -> str:
    """A vendor's base URL, which the environment may replace."""
    return _url(name, _VENDORS[name])


def _url(name: str, vendor: _Vendor) -> str:
    given = os.environ.get(vendor.url_variable) if vendor.url_variable else None
    if not (given or vendor.url):
        raise ValueError(f"{name} needs an address. Set {vendor.url_variable}, or pass base_url=.")
    if not given:
        return vendor.url
    url = urlsplit(given)
    if url.scheme not in ("http", "https"):
        raise ValueError(f"{vendor.url_variable} must start with http:// or https://.")
    path = url.path.rstrip("/")
    # Anthropic's and Azure's own tools take the address without the version.
    if not path or (name in ("anthropic", "azure") and not path.endswith("/v1")):
        path = path.removesuffix("/openai") + vendor.root
    return url._replace(path=path).geturl()
