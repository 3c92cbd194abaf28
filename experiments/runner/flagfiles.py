"""Reading flags and flagfiles into absl's `FlagValues`, without absl's own traps.

Unlike absl: a byte-order mark, quotes and inline comments are understood; `--flag false` means
false; a nested flagfile is found beside the file that names it; and the command line wins over a
flagfile wherever it stands.
"""

import os
import shlex
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from dualjax.base.errors import InputError, check_choice

CONFIGS = Path(__file__).parents[1] / "configs"
MAX_FLAGFILE_BYTES = 1_000_000


class _Setting(NamedTuple):
    name: str
    value: str
    where: str  # the prefix of an error message


def parse(values: flags.FlagValues, argv: Sequence[str], usage: str = "") -> flags.FlagValues:
    if {"--help", "-h", "--helpfull"} & set(argv):
        print(usage, *_help(values), sep="\n")
        raise SystemExit(0)
    given = list(_settings(values, argv, ""))
    files = [s for s in given if s.name == "flagfile"]
    ordered = [s for file in files for s in _read(values, file, Path(), ())]
    for name, value, where in ordered + [s for s in given if s.name != "flagfile"]:
        try:
            values[name].parse(value)
        except flags.Error as error:
            cause = error.__context__ or error
            raise InputError(f"{where}--{name}={value}: {cause}") from None
    values.mark_as_parsed()
    return values


def serialise(values: flags.FlagValues, leave_out: Sequence[str] = ()) -> str:
    """A flagfile that gives these values back."""
    lines = []
    for name in values:
        if (value := values[name].value) is None or name in leave_out:
            continue
        texts = (
            [f"{k}={_as_text(v)}" for k, v in value.items()]
            if isinstance(value, dict)
            else [_as_text(value)]
        )
        lines += [f"--{name}={shlex.quote(text)}\n" for text in texts]
    return "".join(lines)


def warn_in_one_line() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def run(main: Callable[[Sequence[str]], None]) -> None:
    """Runs a command, turning what is not its own fault into one line and an exit status."""
    warn_in_one_line()
    try:
        main(sys.argv[1:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {place}{error.strerror or error}")
    except MemoryError:
        sys.exit("error: out of memory")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr, flush=True)
        if any(not t.daemon for t in threading.enumerate() if t is not threading.main_thread()):
            sys.stdout.flush()
            os._exit(130)  # Python would wait for the threads to finish their cells
        sys.exit(130)


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _settings(values: flags.FlagValues, words: Sequence[str], where: str) -> Iterator[_Setting]:
    words = list(words)
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise InputError(f"{where}{word!r} is not a flag; write --name=value, lists as a,b,c")
        name, equals, value = word.lstrip("-").partition("=")
        name = name.lower().replace("-", "_")
        plain = name.removeprefix("no").lstrip("_")
        if plain != name and plain in values and values[plain].boolean and not equals:
            yield _Setting(plain, "false", where)
            continue
        try:
            check_choice("flag", name, [*values, "flagfile"])
        except InputError as error:
            raise InputError(where + str(error).split("choose from")[0] + "see --help") from None
        if not equals and words and words[0].startswith("="):  # --name = value
            value = words.pop(0)[1:]
        while words and not words[0].startswith("--") and (not value or value.endswith(",")):
            value += words.pop(0)
        if not value and not equals and name in values and values[name].boolean:
            value = "true"
        if not value:
            raise InputError(f"{where}--{name} needs a value")
        yield _Setting(name, value, where)


def _read(
    values: flags.FlagValues, setting: _Setting, folder: Path, parents: tuple[Path, ...]
) -> Iterator[_Setting]:
    path = _find(setting, folder)
    if path.resolve() in parents:
        raise InputError(f"{setting.where}{path} includes itself")
    if path.stat().st_size > MAX_FLAGFILE_BYTES:
        raise InputError(f"{path}: a flagfile may have at most {MAX_FLAGFILE_BYTES:,} bytes")
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    for number, line in enumerate(data.decode(encoding, "surrogateescape").splitlines(), 1):
        where = f"{path}, line {number}: "
        if path.name == "flags.cfg":  # a sweep's folder of version 1 has this older name
            line = line.replace("--simulator=", "--environment=")
        for inner in _settings(values, _words(line, where), where):
            if inner.name == "flagfile":
                yield from _read(values, inner, path.parent, (*parents, path.resolve()))
            else:
                yield inner


def _words(line: str, where: str) -> list[str]:
    lexer, words = shlex.shlex(line, posix=True), []
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # paths keep \ and #
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith(("#", "//")):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError:
        raise InputError(f"{where}a quotation mark is not closed") from None
    return words


def _find(setting: _Setting, folder: Path) -> Path:
    """A file, or else a packaged flagfile by its name or its path in a checkout."""
    given = Path(setting.value).expanduser()
    places = [folder / given, given]
    if given.parent in (Path(), Path("experiments/configs")):
        places.append(CONFIGS / f"{given.name.removesuffix('.cfg')}.cfg")
    for place in places:
        if place.is_file():
            return place
    packaged = ", ".join(sorted(path.stem for path in CONFIGS.glob("*.cfg")))
    raise InputError(f"{setting.where}no flagfile {given}; the packaged ones are: {packaged}")


def _help(values: flags.FlagValues) -> Iterator[str]:
    yield "  --flagfile: a file of flags, or the name of a packaged one"
    for name in values:
        default = values[name].default_unparsed
        suffix = "" if default is None else f" (default: {default})"
        yield flags.text_wrap(f"--{name}: {values[name].help}{suffix}", 100, " " * 6, "  ")
