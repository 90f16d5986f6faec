"""Images and documents: checking them, and turning them into the parts of a message."""

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from ._file_sizes import open_pdf, read_image
from ._util.frozen import jsonable

_MARK = "[attachment {}]"

Source: TypeAlias = str | os.PathLike[str] | bytes


class Attachment:
    """A file for a model. One given by its path is read again when it is used, and is not kept."""

    _max_megabytes: ClassVar[int]

    def __init__(self, source: Source) -> None:
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if not isinstance(source, str | os.PathLike | bytes):
            raise TypeError(
                f"{type(self).__name__} takes a path, bytes or a URL, not {type(source).__name__}. "
                "For an open file, pass its .read()."
            )
        self._source = source
        self._is_url = isinstance(source, str) and source.lower().startswith(
            ("http://", "https://")
        )
        self._path = None
        if not (self._is_url or isinstance(source, bytes) or str(source).startswith("data:")):
            self._path = os.path.abspath(os.path.expanduser(source))
        if not self._is_url:
            self._read()

    @property
    def source(self) -> Source:
        """What it was made from."""
        return self._source

    def __repr__(self) -> str:
        source = self._source
        if self._path:
            shown = repr(os.fspath(source))
        elif self._is_url:  # A user, a password or a query may be a credential.
            scheme, _, rest = str(source).partition("?")[0].partition("//")
            shown = repr(f"{scheme}//{rest.rpartition('@')[2]}")
        else:
            import zlib

            data = source if isinstance(source, bytes) else str(source).encode()
            shown = f"<{len(data):,} bytes, CRC {zlib.crc32(data):08x}>"
        return f"{type(self).__name__}({shown})"

    # FastAPI's encoder calls `dict` on a value that it does not know.
    __iter__: ClassVar[None] = None

    def keys(self) -> list[str]:
        """With this, `dict()` gives it as an OpenAI-style content part."""
        return list(self._part())

    def __getitem__(self, name: str) -> Any:
        return self._part()[name]

    def _part(self) -> dict[str, Any]:
        """It as an OpenAI-style content part, which is JSON data."""
        raise NotImplementedError

    def _media_type(self, data: bytes) -> str:
        """Raises `ValueError`, with the cause and the remedy, if no vendor could read it."""
        raise NotImplementedError

    def _url(self) -> str:
        import base64

        if self._is_url:
            return str(self._source)
        media_type, data = self._read()
        return f"data:{media_type};base64,{base64.b64encode(data).decode()}"

    def _read(self) -> tuple[str, bytes]:
        limit, data = self._max_megabytes * 10**6, self._source
        try:
            if self._path:
                with open(self._path, "rb") as file:
                    data = file.read(limit + 1)
            elif not isinstance(data, bytes):
                data = decode_data_url(str(data))
            assert isinstance(data, bytes)
            if len(data) > limit:
                raise ValueError(f"it is over {self._max_megabytes} MB. Compress it, or split it.")
            if not data:
                raise ValueError("it is empty. Save or download it again.")
            return self._media_type(data), data
        except OSError as error:
            error.filename = str(self._path)[:200]  # Base64 text may have been taken for a path.
            error.add_note(f"{type(self).__name__} takes a file's path, its bytes or a URL.")
            raise
        except ValueError as error:
            raise ValueError(f"{self!r} cannot be sent: {error}") from None


class Image(Attachment):
    """A PNG, JPEG, GIF or WebP picture. Put it in a list with text, in place of a prompt.

    In a tool's result or a step's value, the text `[attachment 1]` marks where the first file
    stood. A Pillow image, or a file's bytes, is attached there too.

    Args:
        source: A path, the file's bytes, a `data:` URL, or an http(s) URL, which the vendor
            fetches. A path is read again each time that the prompt is used.
        detail: How closely an OpenAI model looks. `"low"` is the cheapest.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is damaged, of another format, over 20 MB or over 80 megapixels.
    """

    _max_megabytes = 20

    def __init__(
        self, source: Source, *, detail: Literal["low", "high", "auto", "original"] | None = None
    ) -> None:
        if detail not in (None, "low", "high", "auto", "original"):
            raise ValueError(f'detail must be "low", "high", "auto" or "original", not {detail!r}.')
        self._detail = detail
        super().__init__(source)

    @property
    def detail(self) -> str | None:
        """As it was given."""
        return self._detail

    def _part(self) -> dict[str, Any]:
        detail = {"detail": self._detail} if self._detail else {}
        return {"type": "image_url", "image_url": {"url": self._url(), **detail}}

    def _media_type(self, data: bytes) -> str:
        return read_image(data, check=True)[0]


class Document(Attachment):
    """A PDF. Put it in a list with text, in place of a prompt.

    A journal identifies the PDF by its content and its file name.

    Args:
        source: As for `Image`.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is no PDF, is damaged, needs a password, or is over 50 MB or 10,000 pages.
    """

    _max_megabytes = 50

    def _part(self) -> dict[str, Any]:
        # Vendors tell a file's type by its name, and the folder is none of their business.
        name = os.path.splitext(os.path.basename(self._path or "document"))[0]
        return {"type": "file", "file": {"filename": f"{name}.pdf", "file_data": self._url()}}

    def _media_type(self, data: bytes) -> str:
        open_pdf(data)
        return "application/pdf"


Content: TypeAlias = str | Image | Document | Sequence[str | Image | Document]


def to_parts(content: Sequence[Any]) -> list[Any]:
    """A list of text, attachments and ready parts, as OpenAI-style content parts."""
    return [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else each._part()
        if isinstance(each, Attachment)
        else each
        for each in content
        if each != ""  # Vendors refuse an empty part.
    ]


def with_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a message, with any `Image` or `Document` in its content as a content part."""
    copy, content = dict(message), message.get("content")
    if content and type(content) is not str and has_attachment(content):
        copy["content"] = to_parts(as_list(content))
    return copy


def as_list(content: object) -> Sequence[Any]:
    return content if isinstance(content, list | tuple) else [content]


def read_content(name: str, content: object) -> tuple[str | Image | Document, ...]:
    for each in (items := tuple(as_list(content))):
        if not isinstance(each, str | Image | Document):
            raise TypeError(
                f"{name} must be text, or a list of text, Images and Documents, and not have a "
                f"{type(each).__name__} in it."
            )
    return items


def has_attachment(content: object) -> bool:
    return any(isinstance(each, Attachment) for each in as_list(content))


def is_attachment(part: object) -> bool:
    """Whether a content part is an image, a file or a sound, in any vendor's form."""
    kind = str(part.get("type", "")) if isinstance(part, Mapping) else ""
    return any(word in kind for word in ("image", "file", "document", "audio", "video"))


def text_of(message: Mapping[str, Any]) -> str:
    """A message's text, without its images and files."""
    content = message.get("content")
    if isinstance(content, list | tuple):
        texts = (each if isinstance(each, str) else each.get("text") for each in content)
        return "\n".join(text for text in texts if text is not None)
    return content or ""


def split_attachments(value: object) -> tuple[Any, list[Image | Document]]:
    """Any value as JSON data, with a numbered mark where each attachment stood, and those."""
    found: list[Image | Document] = []
    return jsonable(value, lambda unknown: mark_attachment(unknown, found)), found


def mark_attachment(value: object, found: list[Image | Document]) -> str:
    """A value as text. An attachment is added to `found`, and a numbered mark stands for it."""
    if not isinstance(file := as_attachment(value), Image | Document):
        return str(value)
    found.append(file)
    return _MARK.format(len(found))


def with_marks(files: Sequence[Image | Document]) -> list[str | Image | Document]:
    return [part for at, file in enumerate(files, 1) for part in (_MARK.format(at), file)]


def as_attachment(value: Any) -> Any:
    """A file's bytes or a Pillow image as an attachment. Any other value stays as it is."""
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    elif type(value).__module__.startswith("PIL.") and hasattr(value, "_repr_png_"):
        png = value._repr_png_() or value.convert("RGB")._repr_png_()
        fits = len(png) <= Image._max_megabytes * 10**6
        return Image(png if fits else value.convert("RGB")._repr_jpeg_())
    for kind in (Document, Image) if isinstance(value, bytes) else ():
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def decode_data_url(url: str) -> bytes:
    import base64

    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise ValueError("a data URL must have the form data:TYPE;base64,DATA.")
    return base64.b64decode(data)
