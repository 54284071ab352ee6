"""Reads each type's value from a row image, as the text that a copy gives too. No I/O."""

import struct
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from ipaddress import IPv4Address, IPv6Address
from typing import Literal, TypeAlias
from uuid import UUID

from pumphouse_workers.sources.mysql.charsets import Recode
from pumphouse_workers.sources.read_only import texts

#: From an image and an offset, to the text and the next offset.
Reader: TypeAlias = Callable[[bytes, int], tuple[bytes, int]]

_EPOCH = datetime(1970, 1, 1)
_BYTES_FOR_DIGITS = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)
#: For MySQL's zero date, which comes before every other and is not NULL.
ZERO_DATE = b"-infinity"
#: MariaDB logs these as plain bytes.
OPAQUE: dict[str, Recode] = {
    "uuid": lambda data: str(UUID(bytes=data)).encode(),
    "inet4": lambda data: str(IPv4Address(data)).encode(),
    "inet6": lambda data: IPv6Address(data).compressed.encode(),
}


def integer_type(size: int, unsigned: bool) -> str:
    bits = size * 8 + unsigned
    if bits <= 16:
        return "smallint"
    if bits <= 32:
        return "integer"
    return "bigint" if bits <= 64 else "numeric(20,0)"


def moment(text: bytes, zone: bytes = b"") -> bytes:
    """Format a date or a timestamp, given the text that the server writes."""
    return texts.trimmed(text) + zone if text.strip(b"0-:. ") else ZERO_DATE


def integer(size: int, unsigned: bool) -> Reader:
    def read(data: bytes, at: int) -> tuple[bytes, int]:
        end = at + size
        return b"%d" % int.from_bytes(data[at:end], "little", signed=not unsigned), end

    return read


def fixed(
    size: int, text: Callable[[int], bytes], order: Literal["little", "big"] = "big"
) -> Reader:
    return lambda data, at: (text(int.from_bytes(data[at : at + size], order)), at + size)


def floating(size: int) -> Reader:
    unpack = struct.Struct("<f" if size == 4 else "<d").unpack_from
    text = texts.single if size == 4 else texts.double
    return lambda data, at: (text(unpack(data, at)[0] + 0.0), at + size)


def prefixed(size: int, recode: Recode) -> Reader:
    def read(data: bytes, at: int) -> tuple[bytes, int]:
        start = at + size
        end = start + (data[at] if size == 1 else int.from_bytes(data[at:start], "little"))
        return recode(data[start:end]), end

    return read


def decimal(precision: int, scale: int) -> Reader:
    """Return a reader of MySQL's packed decimals.

    Nine digits take four bytes, with the odd digits at both ends. A negative number is inverted.
    """
    whole = precision - scale
    groups = [each for each in (whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9) if each]
    size = sum(_BYTES_FOR_DIGITS[each] for each in groups)
    steps, shift = [], size * 8
    for digits in groups:
        shift -= 8 * _BYTES_FOR_DIGITS[digits]
        steps.append((10**digits, shift, 256 ** _BYTES_FOR_DIGITS[digits] - 1))
    sign_bit = 1 << size * 8 - 1

    def text(packed: int) -> bytes:
        positive, number = packed & sign_bit, 0
        packed = packed if positive else ~packed
        for factor, shift, mask in steps:
            number = number * factor + ((packed & sign_bit - 1) >> shift & mask)
        digits = b"%0*d" % (scale + 1, number)
        digits = digits[:-scale] + b"." + digits[-scale:] if scale else digits
        return digits if positive or not number else b"-" + digits

    return fixed(size, text)


def year(number: int) -> bytes:
    return b"%d" % (number and 1900 + number)


def date(packed: int) -> bytes:
    return b"%04d-%02d-%02d" % (packed >> 9, packed >> 5 & 15, packed & 31) if packed else ZERO_DATE


def clock(packed: int) -> bytes:
    return b"%02d:%02d:%02d" % (packed >> 12, packed >> 6 & 63, packed & 63)


def calendar(packed: int) -> bytes:
    year_number, month = divmod(packed >> 22, 13)
    return b"%04d-%02d-%02d %b" % (year_number, month, packed >> 17 & 31, clock(packed & 0x1FFFF))


def _with_fraction(size: int, digits: int, text: Callable[[int, bytes], bytes]) -> Reader:
    extra = (digits + 1) // 2

    def both(packed: int) -> bytes:
        whole, fraction = divmod(packed, 256**extra)
        return text(whole, (b".%0*d" % (2 * extra, fraction)).rstrip(b"0") if fraction else b"")

    return fixed(size + extra, both)


def datetime_of(digits: int) -> Reader:
    def text(whole: int, fraction: bytes) -> bytes:
        return calendar(whole - 2**39) + fraction if whole != 2**39 or fraction else ZERO_DATE

    return _with_fraction(5, digits, text)


def timestamp_of(digits: int) -> Reader:
    def text(seconds: int, fraction: bytes) -> bytes:
        at = str(_EPOCH + timedelta(seconds=seconds)).encode()
        return at + fraction + b"+00" if seconds or fraction else ZERO_DATE

    return _with_fraction(4, digits, text)


def time_of(digits: int) -> Reader:
    extra = (digits + 1) // 2

    def text(packed: int) -> bytes:
        signed = packed - (1 << 8 * (3 + extra) - 1)
        whole, fraction = divmod(abs(signed), 256**extra)
        sign = b"-" if signed < 0 else b""
        return texts.trimmed(b"%b%b.%0*d" % (sign, clock(whole), 2 * extra, fraction))

    return fixed(3 + extra, text)


def bits(width: int, number: int) -> bytes:
    return f"{number:0{width}b}".encode()


def one_label(size: int, labels: Sequence[bytes]) -> Reader:
    return fixed(size, [b"", *labels].__getitem__, "little")


def some_labels(size: int, labels: Sequence[bytes]) -> Reader:
    return fixed(
        size,
        lambda mask: b",".join(each for at, each in enumerate(labels) if mask >> at & 1),
        "little",
    )
