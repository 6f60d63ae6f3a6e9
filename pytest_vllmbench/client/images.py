"""Images in prompts: read from a file, or made at a given size."""

import base64
import random
import re
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import MIB
from ..records.raw import Message

FILE_LIMIT = 20 * MIB
LONGEST_SIDE = 8192
_MADE = "made:"  # a prompt holds only the size, so that its workload does not depend on an encoder's bytes


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _from_file(path: Path, where: str) -> str:
    from PIL import Image

    try:
        if path.stat().st_size > FILE_LIMIT:
            raise InputError(f"{where}: {path} is over the limit of {FILE_LIMIT // MIB} MiB; scale it down")
        with Image.open(path) as image:
            return _data_url(Image.MIME.get(image.format or "", "image/png"), path.read_bytes())
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        why = getattr(error, "strerror", None) or "it is no image"
        raise InputError(
            f"{where}: {path}: {why}; give an image's path, a URL, or a size such as 640x480"
        ) from None


def image_part(given: object, folder: Path, where: str) -> dict[str, Any]:
    """A part of a message's content, from a size such as 640x480, a URL or a path."""
    if not isinstance(given, (str, Path)):
        raise InputError(f"{where}: {given!r:.60} is not a path, a URL, or a size such as 640x480")
    url = str(given).strip()
    if size := re.fullmatch(r"(\d+) ?[xX×] ?(\d+)", url):
        if not all(0 < int(side) <= LONGEST_SIDE for side in size.groups()):
            raise InputError(f"{where}: {url}: each side must be from 1 to {LONGEST_SIDE} pixels")
        url = f"{_MADE}{int(size[1])}x{int(size[2])}"
    elif not re.match(r"(https?|file|data):", url):
        url = _from_file(folder / Path(url).expanduser(), where)
    return {"type": "image_url", "image_url": {"url": url}}


@lru_cache(maxsize=16)
def _made(size: str) -> str:
    """Soft patches of colour, which take about as many bytes as a photograph."""
    from PIL import Image

    width, height = map(int, size.split("x"))
    patches = Image.frombytes("RGB", (32, 32), random.Random(size).randbytes(3 * 32 * 32))
    patches.resize((width, height), Image.Resampling.BICUBIC).save(file := BytesIO(), "JPEG", quality=90)
    return _data_url("image/jpeg", file.getvalue())


def plain_image(colour: tuple[int, int, int]) -> dict[str, Any]:
    """Makes a part of a message's content that shows one colour."""
    from PIL import Image

    file = BytesIO()
    Image.new("RGB", (224, 224), colour).save(file, "PNG")
    return {"type": "image_url", "image_url": {"url": _data_url("image/png", file.getvalue())}}


def showing(messages: list[Message], parts: list[dict[str, Any]]) -> list[Message]:
    """With these images before the text of the user's last message."""
    at = max(
        (at for at, message in enumerate(messages) if message["role"] == "user"), default=len(messages) - 1
    )
    content = messages[at].get("content") or ""
    text = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*messages[:at], messages[at] | {"content": [*parts, *text]}, *messages[at + 1 :]]


def is_image(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("image_url"), dict)


def has_images(messages: list[Message]) -> bool:
    return any(isinstance(m.get("content"), list) and any(map(is_image, m["content"])) for m in messages)


def with_images(messages: list[Message], salt: str | None) -> list[Message]:
    """As they are sent. vLLM keeps what it made of an image under its `uuid`, and `cache_salt` does not hide that."""

    def sent(part: Any, place: str) -> Any:
        if not is_image(part):
            return part
        url = str(part["image_url"].get("url"))
        made = {"image_url": {"url": _made(url.removeprefix(_MADE))}} if url.startswith(_MADE) else {}
        return ({"uuid": f"{salt}-{place}"} if salt else {}) | part | made

    return [
        message | {"content": [sent(part, f"{turn}-{at}") for at, part in enumerate(message["content"])]}
        if isinstance(message.get("content"), list)
        else message
        for turn, message in enumerate(messages)
    ]
